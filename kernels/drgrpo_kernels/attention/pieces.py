"""Cuts long rows' keys into pieces of nearly equal size, so that they fill the card.

Row r has the pieces from bounds[r] to bounds[r + 1], and owners[p] is the row of piece p. A row
that is given none does nothing, and its output is 0.
"""

import numpy as np

from drgrpo_kernels import attention

PIECE_KEYS = 384  # shorter pieces spend too long starting and merging
MOST_WAVES = 8  # of one block for each multiprocessor
MERGE_TILES = 4  # a warp reads this many in the time that merging the pieces takes


def cut(
    keys: np.ndarray, rows: int, kv_heads: int, head_size: int, multiprocessors: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """`keys` counts those of the first of `rows` rows. None, if whole rows are as quick."""
    tile, total, longest = 2048 // head_size, int(keys.sum()), int(keys.max())
    warps = attention.row_warps(rows, kv_heads, head_size, multiprocessors)
    resident = attention.resident_warps(attention.PIECE_WARPS, head_size)
    in_pieces = 1.25 * total * kv_heads / (multiprocessors * resident) + MERGE_TILES * tile
    if longest < 2 * PIECE_KEYS or longest / warps <= in_pieces:
        return None

    # Few different counts, as each needs a CUDA graph. Beyond the blocks that run at once, more
    # pieces only serve to even out the rows.
    wave, waves = max(1, multiprocessors // kv_heads), 1
    useful = min(max(resident // attention.PIECE_WARPS, 4 * len(keys) // wave), MOST_WAVES)
    while waves * wave < 2 * len(keys) or waves < min(useful, total // (wave * PIECE_KEYS)):
        waves *= 2
    spare = waves * wave - len(keys)
    counts = 1 + np.diff(keys.cumsum() * spare // total, prepend=0)
    bounds = np.full(rows + 1, waves * wave)
    bounds[: len(keys)] = counts.cumsum() - counts
    return np.repeat(np.arange(len(keys)), counts), bounds
