"""How the two linear kernels share a product out over a card's multiprocessors.

The rules come from timing whole layers in a graph: a tile that is fastest alone may keep the next
launch from starting early.
"""

MULTIPROCESSORS = 132  # of Hopper
SHORT_INPUTS = 1024  # below this, a block spends longer starting than multiplying
LONG_INPUTS = 2048  # from here on, every block reading all of x costs more than a cluster's sum
LONGEST_INPUTS = 4096  # from here on, a block gains from more warps
SMALL_BYTES = 2_500_000  # of weights that take less time to read than a launch takes
HALF_SHARED_BYTES = 112 << 10  # two blocks fit, so one fetches weights while the other computes

# streamed_linear_kernel.py
TILE_ROWS, TILE_FEATURES = 16, 8
CHUNK = 32  # columns that a warp loads at once
WARPS = 8  # usually, and the most tiles: their partial sums then take 64 KB of sm_86's 99
MOST_STREAMED_ROWS = 64
BLOCK_WEIGHT_BYTES = 200 << 10
LIGHT_GATED_BYTES = 10_000_000  # of weights whose product gains from twice the warps
STAGED_DEPTH = 8
MOST_GATED_TILES = 3  # unstaged. Two such blocks beat one that is twice as wide.
# In flight, with 8 and with 16 warps on a multiprocessor. Each takes four of a lane's 255 or 128
# registers, as a tile's sums do.
MOST_LOADS, MOST_CROWDED_LOADS = 57, 25

# tiled_linear_kernel.py
GROUP_ROWS = 64
MANY_ROWS = 256  # above this, a product is bound by the tensor cores
DEPTH = 64  # columns per step: one 128-byte swizzle
FEWEST_FEATURES = 40  # narrower tiles only add readers of x
MOST_FEATURES = 152  # a gate's and an up's sums then fill a warpgroup's registers
BLOCKS_IN_FOURS = 112  # clusters of four leave some multiprocessors out
WHOLE_RING_BYTES = 226 << 10


def serves(inputs: int, outputs: int) -> bool:
    return inputs > DEPTH and inputs % DEPTH == 0 and outputs % TILE_FEATURES == 0


def is_small(inputs: int, outputs: int, gated: int) -> bool:
    return _weight_bytes(inputs, outputs, gated) <= SMALL_BYTES


def streamed_on_hopper(
    rows: int, inputs: int, outputs: int, normed: bool, gated: bool
) -> dict[str, int] | None:
    """One block for each multiprocessor, if their shared memory holds the weights."""
    all_tiles = outputs // TILE_FEATURES
    share = _ceil(all_tiles, MULTIPROCESSORS)
    block_bytes = _weight_bytes(inputs, share * TILE_FEATURES, gated)
    if rows > TILE_ROWS or share > WARPS or block_bytes > BLOCK_WEIGHT_BYTES:
        return None
    if normed and not gated and is_small(inputs, outputs, gated):
        return unstaged(MULTIPROCESSORS, rows, inputs, outputs, normed, gated, overlapped=True)

    # Clusters of four fit one wave only if two blocks can share a multiprocessor.
    fours = inputs >= SHORT_INPUTS and inputs % (4 * CHUNK) == 0
    splits = 1 if normed or gated else 4 if fours and block_bytes <= HALF_SHARED_BYTES else 2
    while share * splits > min(WARPS, all_tiles):
        splits //= 2
    light = gated and _weight_bytes(inputs, outputs, gated) <= LIGHT_GATED_BYTES
    warps = _warps(inputs // splits, share * splits) * (1 + light)
    plan = {"tiles": share * splits, "warps": warps, "splits": splits}
    # Half of the registers are left to the launches that overlap.
    return plan | {"staged": True, "depth": STAGED_DEPTH, "resident": 2 - light}


def unstaged(
    multiprocessors: int,
    rows: int,
    inputs: int,
    outputs: int,
    normed: bool,
    gated: bool,
    overlapped: bool = False,
) -> dict[str, int]:
    """For any card: the block that brings the fewest bytes to the busiest multiprocessor."""
    row_blocks, all_tiles = min(rows, MOST_STREAMED_ROWS) // TILE_ROWS, outputs // TILE_FEATURES

    def loads(tiles: int) -> int:
        """A lane's, for one chunk."""
        return 2 + tiles * (1 + gated) + normed

    def busiest(tiles: int) -> int:
        return _ceil(row_blocks * _ceil(all_tiles, tiles), multiprocessors)

    def depth(warps: int, most_loads: int) -> int:
        chunks = _ceil(inputs // CHUNK, warps)
        if chunks * loads(tiles) <= most_loads:  # all at once, and the sums take their place
            return chunks
        return (most_loads - tiles * (1 + gated)) // loads(tiles)

    choices = range(1, min(MOST_GATED_TILES if gated else WARPS, all_tiles) + 1)
    tiles = min(choices, key=lambda tiles: busiest(tiles) * loads(tiles))
    warps, resident = _warps(inputs, tiles), 1
    short = rows <= TILE_ROWS and inputs < SHORT_INPUTS and not (gated or overlapped)
    if busiest(tiles) > 1 and depth(warps, MOST_CROWDED_LOADS) > 1:
        resident = 2
    elif short or (tiles == 1 and inputs >= LONGEST_INPUTS):
        warps *= 2
    most_loads = MOST_LOADS if resident == 1 and warps <= WARPS else MOST_CROWDED_LOADS
    plan = {"tiles": tiles, "warps": warps, "splits": 1}
    return plan | {"staged": False, "depth": depth(warps, most_loads), "resident": resident}


def tiled(rows: int, inputs: int, outputs: int, normed: bool, gated: bool) -> dict[str, int]:
    """The narrowest tiles that cover `rows` rows in the fewest waves of blocks."""
    long = inputs >= (LONG_INPUTS if rows > GROUP_ROWS else SHORT_INPUTS) and not (normed or gated)
    longest = long and inputs >= LONGEST_INPUTS
    splits = 1 if not long else 4 if rows <= (MANY_ROWS if longest else 2 * GROUP_ROWS) else 2
    if not (long or gated):  # a closer fit gains these nothing, and is one more kernel to build
        rows = 1 << (rows - 1).bit_length()

    def share(groups: int) -> int:
        return _ceil(outputs, _wave(splits) // splits // _ceil(rows, groups * GROUP_ROWS))

    paired = longest or splits == 4 or share(1) > MOST_FEATURES
    groups = 2 if rows > GROUP_ROWS and paired else 1
    rounds = _ceil(share(groups), MOST_FEATURES)
    features = max(8 * _ceil(share(groups), 8 * rounds), FEWEST_FEATURES)

    stage_bytes = 2 * DEPTH * (groups * GROUP_ROWS + (1 + gated) * features)
    half, whole = (
        (room - 2 * inputs * normed) // stage_bytes
        for room in (HALF_SHARED_BYTES, WHOLE_RING_BYTES)
    )
    # A brief product gains more from starting beside the launch before it than from a whole ring.
    brief = inputs < SHORT_INPUTS if gated else is_small(inputs, outputs, gated)
    shares = normed and brief and half * groups >= 6
    stages = min(_ceil(inputs, DEPTH * splits), half if shares else whole)
    return {"groups": groups, "features": features, "splits": splits, "stages": stages}


def waves(rows: int, outputs: int, groups: int, features: int, splits: int) -> int:
    """Of a tiled plan."""
    blocks = _ceil(rows, groups * GROUP_ROWS) * _ceil(outputs, features) * splits
    return _ceil(blocks, _wave(splits))


def _wave(splits: int) -> int:
    return BLOCKS_IN_FOURS if splits == 4 else MULTIPROCESSORS


def _warps(span: int, tiles: int) -> int:
    """A warp takes four chunks or more, and finishes at most one tile."""
    chunks = span // CHUNK
    return max(_ceil(chunks, max(4, _ceil(chunks, WARPS))), tiles)


def _weight_bytes(inputs: int, outputs: int, gated: int) -> int:
    return 2 * inputs * outputs * (1 + gated)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
