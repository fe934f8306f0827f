"""How the two linear kernels share a product out over Hopper's multiprocessors.

The rules come from timing whole layers in a graph: a tile that is fastest alone may keep the next
launch from starting early.
"""

MULTIPROCESSORS = 132
LONG_INPUTS = 2048  # from here on, every block reading all of x costs more than a cluster's sum

# streamed_linear_kernel.py
STREAMED_ROWS = 16
TILE_FEATURES = 8
CHUNK = 32  # columns that a warp loads at once
BLOCK_WEIGHT_BYTES = 160 << 10
SPLITS = 4

# tiled_linear_kernel.py
GROUP_ROWS = 64
DEPTH = 64  # columns per step: one 128-byte swizzle
FEWEST_FEATURES = 40  # narrower tiles only add readers of x
MOST_FEATURES = 152  # a gate's and an up's sums then fill a warpgroup's registers
BLOCKS_IN_FOURS = 112  # clusters of four leave some multiprocessors out
WHOLE_RING_BYTES = 226 << 10
HALF_RING_BYTES = 112 << 10  # two blocks fit, so one fetches weights while the other computes


def serves(inputs: int, outputs: int, gated: bool) -> bool:
    fits = _tile_bytes(inputs, gated) <= BLOCK_WEIGHT_BYTES
    return fits and inputs > DEPTH and inputs % DEPTH == 0 and outputs % TILE_FEATURES == 0


def streamed(inputs: int, outputs: int, normed: bool, gated: bool) -> dict[str, int]:
    """Gives each multiprocessor one block, where shared memory can hold its share of weights."""
    share = _ceil(outputs // TILE_FEATURES, MULTIPROCESSORS)
    long = inputs >= LONG_INPUTS and inputs % (SPLITS * CHUNK) == 0
    splits = SPLITS if long and share == 1 and not (normed or gated) else 1
    chunks = inputs // CHUNK // splits
    warps = _ceil(chunks, max(4, _ceil(chunks, 8)))
    tiles = min(share * splits, warps, BLOCK_WEIGHT_BYTES * splits // _tile_bytes(inputs, gated))
    return {"tiles": tiles, "warps": warps, "splits": splits}


def tiled(rows: int, inputs: int, outputs: int, normed: bool, gated: bool) -> dict[str, int]:
    """The narrowest tiles that cover `rows` rows in the fewest waves of blocks."""
    long = inputs >= LONG_INPUTS and not (normed or gated)
    splits = 1 if not long else 4 if rows <= 256 else 2
    blocks = BLOCKS_IN_FOURS if splits == 4 else MULTIPROCESSORS

    def share(groups: int) -> int:
        return _ceil(outputs, blocks // splits // _ceil(rows, groups * GROUP_ROWS))

    groups = 2 if rows > GROUP_ROWS and (long or share(1) > MOST_FEATURES) else 1
    waves = _ceil(share(groups), MOST_FEATURES)
    features = max(8 * _ceil(share(groups), 8 * waves), FEWEST_FEATURES)

    stage_bytes = 2 * DEPTH * (groups * GROUP_ROWS + (1 + gated) * features)
    small = normed and 6 * stage_bytes <= HALF_RING_BYTES
    room = (HALF_RING_BYTES if small else WHOLE_RING_BYTES) - 2 * inputs * normed
    stages = min(_ceil(inputs, DEPTH * splits), room // stage_bytes)
    return {"groups": groups, "features": features, "splits": splits, "stages": stages}


def _tile_bytes(inputs: int, gated: bool) -> int:
    return 2 * inputs * TILE_FEATURES * (1 + gated)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
