import sys

import pytest

from drgrpo.config.reward import RewardConfig
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import is_right
from drgrpo.rewards.scoring import Rewards


@pytest.mark.parametrize(
    ("completion", "reference", "lenient", "strict"),
    [
        (r"So \boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", True, True),
        (r"\boxed{(x+1)^2}", "$x^2 + 2x + 1$", True, True),
        (r"\boxed{\{2, 1\}}", r"Hence \boxed{\{1,2\}}.", True, True),
        (r"\boxed{(x+1)^2}", "x^2 + 1", False, False),
        (r"It comes to $2\pi$.", r"2\pi", True, False),
        ("#### 1/2", "0.5", True, False),
        ("The answer is 18 dollars a day.", "18", True, False),
        ("#### Step 1\nWe get $x + 1$.", "1 + x", True, False),
        ("", "1", False, False),
    ],
)
def test_math_verify_compares_mathematics(completion, reference, lenient, strict):
    pytest.importorskip("math_verify")
    assert is_right(completion, reference, "math_verify", None) is lenient
    assert is_right(completion, reference, "math_verify", "boxed") is strict


def test_a_missing_checker_names_its_extra_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="`math` extra"):
        Rewards(RewardConfig(checker="math_verify"))
