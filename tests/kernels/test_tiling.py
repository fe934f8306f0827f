"""Only a few shapes ever run on a GPU here, so the plans for all others are checked on paper."""

from hypothesis import given
from hypothesis import strategies as st

from drgrpo_kernels import linear
from drgrpo_kernels.linear import tiling
from drgrpo_kernels.verify.case import Draw, cases

SHARED_BYTES = 227 << 10
BARRIER_BYTES = 512
KINDS = [{"normed": True}, {"normed": True, "gated": True}, {"residual": True}]


@given(st.integers(17, 2000), st.integers(2, 80), st.integers(1, 2000), st.sampled_from(KINDS))
def test_a_tiled_plan_fits_the_multiprocessor(rows, steps, eighths, kind):
    plan = dict(linear.variant(rows, 64 * steps, 8 * eighths, **kind).parameters)
    groups, features, splits, stages = (plan[k] for k in ("groups", "features", "splits", "stages"))
    ring = stages * 128 * (64 * groups + (1 + plan["gated"]) * features)

    assert features % 8 == 0
    assert features <= tiling.MOST_FEATURES
    assert ring + 128 * steps * plan["normed"] + BARRIER_BYTES <= SHARED_BYTES
    assert stages >= 2, "a warp waits for one step before it frees the one before"
    assert stages <= -(-steps // splits), "the ring is filled whole at the start"
    assert 4 * groups % splits == 0, "every split finishes as many warps"
    assert 64 * groups * features * (4 if splits > 1 else 2) <= ring, "the sums reuse the ring"


def test_qwens_products_take_one_wave_of_blocks():
    products = [(896, 1152, KINDS[0]), (896, 896, KINDS[2]), (896, 4864, KINDS[1])]
    for inputs, outputs, kind in [*products, (4864, 896, KINDS[2])]:
        for rows in linear.TUNED_ROWS[1:]:
            plan = dict(linear.variant(rows, inputs, outputs, **kind).parameters)
            tiles = -(-rows // (64 * plan["groups"])) * -(-outputs // plan["features"])
            assert tiles * plan["splits"] <= (112 if plan["splits"] == 4 else 132)


def test_each_variant_is_verified_on_rows_that_select_it():
    for rows in linear.TUNED_ROWS:
        variant = linear.variant(rows, 2048, 64, residual=True)
        counts = [len(case.arguments(Draw(0, "cpu"))[0]) for case in cases(variant, 132)]
        assert rows in counts
        assert any(count % 16 for count in counts)
        assert {linear.variant(count, 2048, 64, residual=True) for count in counts} == {variant}
