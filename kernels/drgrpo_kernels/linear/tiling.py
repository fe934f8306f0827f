"""How the two linear kernels share a product out over a card's multiprocessors.

The rules come from timing whole layers in a graph: a tile that is fastest alone may keep the next
launch from starting early.
"""

MULTIPROCESSORS = 132  # of Hopper
LONG_INPUTS = 2048  # from here on, every block reading all of x costs more than a cluster's sum
HALF_SHARED_BYTES = 112 << 10  # two blocks fit, so one fetches weights while the other computes

# streamed_linear_kernel.py
TILE_ROWS, TILE_FEATURES = 16, 8
CHUNK = 32  # columns that a warp loads at once
MOST_WARPS = 8  # and so tiles: their partial sums then take at most 64 KB of sm_86's 99
MOST_STREAMED_ROWS = 64
MOST_STAGED_ROWS = 16
BLOCK_WEIGHT_BYTES = 160 << 10
SPLITS = 4
STAGED_DEPTH = 8
MOST_LOADS = 57  # in flight. Each takes four of a lane's 255 registers, as a tile's sums do.

# tiled_linear_kernel.py
GROUP_ROWS = 64
DEPTH = 64  # columns per step: one 128-byte swizzle
FEWEST_FEATURES = 40  # narrower tiles only add readers of x
MOST_FEATURES = 152  # a gate's and an up's sums then fill a warpgroup's registers
BLOCKS_IN_FOURS = 112  # clusters of four leave some multiprocessors out
WHOLE_RING_BYTES = 226 << 10


def serves(inputs: int, outputs: int) -> bool:
    return inputs > DEPTH and inputs % DEPTH == 0 and outputs % TILE_FEATURES == 0


def staged(
    rows: int, inputs: int, outputs: int, normed: bool, gated: bool
) -> dict[str, int] | None:
    """One block for each of Hopper's multiprocessors, if their shared memory holds the weights."""
    if rows > MOST_STAGED_ROWS:
        return None
    all_tiles = outputs // TILE_FEATURES
    share = _ceil(all_tiles, MULTIPROCESSORS // _ceil(rows, TILE_ROWS))
    long = inputs >= LONG_INPUTS and inputs % (SPLITS * CHUNK) == 0 and all_tiles >= SPLITS
    splits = SPLITS if long and share == 1 and not (normed or gated) else 1
    if share > MOST_WARPS or 2 * inputs * TILE_FEATURES * share * (1 + gated) > BLOCK_WEIGHT_BYTES:
        return None
    plan = _streamed(inputs, 1, share * splits, splits)
    return plan | {"staged": True, "depth": STAGED_DEPTH}


def unstaged(
    multiprocessors: int, rows: int, inputs: int, outputs: int, normed: bool, gated: bool
) -> dict[str, int]:
    """For any other card: the block that brings the fewest bytes to the busiest multiprocessor."""
    all_rows, all_tiles = min(rows, MOST_STREAMED_ROWS) // TILE_ROWS, outputs // TILE_FEATURES

    def loads(row_tiles: int, tiles: int) -> int:
        """A lane's, for one chunk."""
        return 2 * row_tiles + tiles * (1 + gated) + normed

    def cost(block: tuple[int, int]) -> int:
        blocks = _ceil(all_rows, block[0]) * _ceil(all_tiles, block[1])
        return _ceil(blocks, multiprocessors) * loads(*block)

    blocks = [
        (row_tiles, tiles)
        for row_tiles in range(all_rows, 0, -1)  # of equals, the first rereads the weights least
        for tiles in range(1, min(MOST_WARPS // row_tiles, all_tiles) + 1)
    ]
    row_tiles, tiles = min(blocks, key=cost)
    plan, each = _streamed(inputs, row_tiles, tiles, 1), loads(row_tiles, tiles)
    depth = _ceil(inputs // CHUNK, plan["warps"])  # all at once, and the sums take their place
    if depth * each > MOST_LOADS:
        depth = (MOST_LOADS - row_tiles * tiles * (1 + gated)) // each
    return plan | {"staged": False, "depth": depth}


def tiled(rows: int, inputs: int, outputs: int, normed: bool, gated: bool) -> dict[str, int]:
    """The narrowest tiles that cover `rows` rows in the fewest waves of blocks."""
    long = inputs >= LONG_INPUTS and not (normed or gated)
    splits = 1 if not long else 4 if rows <= 256 else 2

    def share(groups: int) -> int:
        return _ceil(outputs, _wave(splits) // splits // _ceil(rows, groups * GROUP_ROWS))

    groups = 2 if rows > GROUP_ROWS and (long or share(1) > MOST_FEATURES) else 1
    rounds = _ceil(share(groups), MOST_FEATURES)
    features = max(8 * _ceil(share(groups), 8 * rounds), FEWEST_FEATURES)

    stage_bytes = 2 * DEPTH * (groups * GROUP_ROWS + (1 + gated) * features)
    half, whole = (
        (room - 2 * inputs * normed) // stage_bytes
        for room in (HALF_SHARED_BYTES, WHOLE_RING_BYTES)
    )
    # With few rows, the launches on either side are streamed ones, on every multiprocessor.
    shares = half >= 4 if rows <= MOST_STAGED_ROWS else normed and half >= 6
    stages = min(_ceil(inputs, DEPTH * splits), half if shares else whole)
    return {"groups": groups, "features": features, "splits": splits, "stages": stages}


def waves(rows: int, outputs: int, groups: int, features: int, splits: int) -> int:
    """Of a tiled plan."""
    blocks = _ceil(rows, groups * GROUP_ROWS) * _ceil(outputs, features) * splits
    return _ceil(blocks, _wave(splits))


def _wave(splits: int) -> int:
    return BLOCKS_IN_FOURS if splits == 4 else MULTIPROCESSORS


def _streamed(inputs: int, row_tiles: int, tiles: int, splits: int) -> dict[str, int]:
    """A warp takes four chunks or more, and finishes at most one tile."""
    chunks = inputs // CHUNK // splits
    warps = max(_ceil(chunks, max(4, _ceil(chunks, MOST_WARPS))), row_tiles * tiles)
    return {"row_tiles": row_tiles, "tiles": tiles, "warps": warps, "splits": splits}


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
