import pytest

from drgrpo.errors import UserError
from drgrpo.records.inputs import FREE_ON_RESUME, Inputs

THEN = Inputs(
    settings={"gpu": "A10G", "seed": 0},
    read={"verify_kernels/record.json": "a", "prepare_data/train.jsonl": "b"},
    closed_over={"cache": "empty"},
)


def now(**changes):
    return THEN.model_copy(update=changes)


def test_a_checkpoint_resumes_on_another_card_but_not_on_other_problems():
    moved = now(settings={"gpu": "H100"}, read=THEN.read | {"verify_kernels/record.json": "c"})
    assert moved.differences(THEN) == ["gpu", "verify_kernels/record.json"]
    assert moved.accepts(THEN, free=FREE_ON_RESUME)
    other = now(read=THEN.read | {"prepare_data/train.jsonl": "c"})
    assert not other.accepts(THEN, free=FREE_ON_RESUME)


@pytest.mark.parametrize("closed_over", [{"cache": "full"}, {"cache": None}, {}])
def test_the_caller_decides_where_only_what_a_function_closes_over_differs(closed_over):
    with pytest.raises(UserError, match=r"but for cache.*resume=True"):
        now(closed_over=closed_over).accepts(THEN)
    assert now(closed_over=closed_over).accepts(THEN, resume=True)
    assert not now(closed_over=closed_over).accepts(THEN, resume=False)
    assert not now(closed_over=closed_over, settings={"seed": 1}).accepts(THEN, resume=True)
