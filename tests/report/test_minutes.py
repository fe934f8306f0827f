from pathlib import Path

import pytest

from drgrpo.errors import UserError
from drgrpo.report.minutes import plot_minutes
from drgrpo.stages.compare import compare

REFERENCE = Path(__file__).parents[2] / "results/reference"
SLOW = [
    {"step": 0, "validation_accuracy": 0.125},
    {"step": 1, "seconds": 30, "entropy": 0.4},
    {"step": 2, "seconds": 90, "entropy": 0.3, "validation_accuracy": 0.25},
]


def test_each_run_is_drawn_against_its_own_minutes():
    fast = [{"step": 1, "seconds": 6, "entropy": 0.5}]
    figure = plot_minutes({"slow": SLOW, r"fast $\x$": fast}, Path("new/both.png"))
    drawn = [[line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes]
    assert drawn == [[[[0, 12.5], [1.5, 25]], []], [[[0.5, 0.4], [1.5, 0.3]], [[0.1, 0.5]]]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["slow", r"fast $\x$"]


@pytest.mark.parametrize(("part", "panels"), [("answer", 1), ("brief", 2)])
def test_the_reward_is_drawn_if_a_users_function_has_a_part_in_it(part, panels):
    row = SLOW[0] | {"validation_reward": 0.1, f"validation_reward/{part}": 0.1}
    assert len(plot_minutes({"a": [row]}, Path("a.png")).axes) == panels


def test_compare_plots_exports():
    compare(REFERENCE, REFERENCE, Path("both.png"))
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("metrics", "name", "cause"),
    [([], "a.png", "nothing to plot"), (SLOW, "a.csv", "end the name")],
)
def test_what_cannot_be_drawn_is_named(metrics, name, cause):
    with pytest.raises(UserError, match=cause):
        plot_minutes({"a": metrics}, Path(name))
    assert not Path(name).exists()
