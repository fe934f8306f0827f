import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drgrpo.answers import final_answer, find_number, is_correct, is_strictly_correct

PROSE = "Let me check that once more, just to be sure. " * 11

# completion, reference, lenient, strict
CASES = [
    ("#### 2,450", "2450", True, True),
    ("#### 1,999", "1,080", False, False),
    ("#### 1080", "1,080", True, True),
    (r"\boxed{12{,}500}", "12500", True, False),
    (r"\boxed{\text{12500}}", "12500", True, False),
    (r"\boxed{12\,500}", "12500", True, False),
    (r"\boxed{12,\!500}", "12500", True, False),
    ("#### 64.", "64", True, True),
    ("#### $64", "64", True, True),
    ("#### 64.00", "64", True, True),
    (r"\$64", "64", True, False),
    ("**64**", "64", True, False),
    ("#### **64**", "64", True, True),
    ("####\n64", "64", True, True),
    ("#### 64.5", "64", False, False),
    (r"\boxed{-7}", "7", False, False),
    (r"\boxed{-7}", "-7", True, False),
    ("#### -$7", "-7", True, True),
    ("#### −7", "-7", True, True),
    ("It fell to –7", "7", False, False),
    ("pages 10-7", "7", True, False),
    (f"#### 31\n{PROSE} 4 + 5 = 9", "31", True, True),
    (f"#### 31 {PROSE} 4 + 5 = 9", "9", False, False),
    ("That is 48 pens, in all.", "48", True, False),
    ("The answer is 12, as 3 rows hold 4.", "12", True, False),
    ("**Final Answer:** 12, from 3 rows", "12", True, False),
    ("The answer is 3 * 4 = 12.", "12", True, False),
    ("#### 5\nNo, wait.\n#### 6", "6", True, True),
    ("#### 5\nNo, wait.\n#### 6", "5", False, False),
    ("#### 5\nNo, the answer is 6", "5", False, False),
    ("#### 6\nSo the answer is 6", "6", True, True),
    ("#### 6\n####", "6", True, True),
    ("#### Step 2\nShe has 14 left.", "14", True, False),
    ("#### Working\nShe has 14 left.", "14", True, False),
    ("<answer> 8 </answer> after 3 tries", "8", True, False),
    (r"\boxed{x = 5}", "5", True, False),
    (r"\boxed{48 \text{ pens}}", "48", True, False),
    (r"\boxed{\frac{3}{4}}", "0.75", True, False),
    ("#### 3/4", "3", False, False),
    ("#### .5", "1/2", True, True),
    ("#### 25%", "25", True, True),
    (r"\boxed{2^{10}}", "2", False, False),
    (r"\boxed{2\sqrt{3}}", "3", False, False),
    ("the sizes are 1,2,3", "3", True, False),
    ("#### 9007199254740993", "9007199254740992", False, False),
    ("#### 7", "3 + 4 = 7\n#### 7", True, True),
    ("#### paris.", "Paris", True, True),
    ("I think:\nParis", "Paris", True, False),
    ("#### Lyon, not Paris", "Paris", False, False),
    ("", "0", False, False),
    ("####", "0", False, False),
    ("", "", False, False),
]


@pytest.mark.parametrize(("completion", "reference", "lenient", "strict"), CASES)
def test_grades(completion, reference, lenient, strict):
    for text in {completion, completion and f"First 17 - 2 = 15.\n{completion}"}:
        assert is_correct(text, reference) is lenient
        assert is_strictly_correct(text, reference) is strict


def test_strict_takes_only_the_format_asked_for():
    formats = {"hashes": "#### 4", "boxed": r"\boxed{4}", "tags": "<answer>4</answer>"}
    for asked in formats:
        for used, completion in formats.items():
            assert is_strictly_correct(completion, "4", asked) is (asked == used)


def test_a_worked_solution_gives_its_final_answer():
    assert final_answer("2 + 2 = 4\n#### 4") == "4"
    assert final_answer(r"So $\boxed{\frac{\pi}{2}}$.") == r"\frac{\pi}{2}"
    assert final_answer(" Paris ") == "Paris"


def test_every_gsm8k_solution_is_right_and_only_for_its_own_answer(gsm8k_folder):
    solutions = [
        json.loads(line)["answer"]
        for split in ("train", "test")
        for line in (gsm8k_folder / f"{split}.jsonl").read_bytes().splitlines()
    ]
    assert len(solutions) == 8792
    for solution in solutions:
        answer = solution.rpartition("#### ")[2]
        assert is_correct(solution, answer)
        assert is_strictly_correct(solution, answer)
        assert not is_correct(solution, str(int(answer.replace(",", "")) + 1))


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,}", "**{}**", "{}.00"]))
def test_spellings_of_a_number_have_its_value(number, spelling):
    for frame in ("#### @", r"\boxed{@}", "The answer is @.", "It comes to @ in all."):
        assert find_number(frame.replace("@", spelling.format(number))) == Fraction(number)


@given(st.lists(st.sampled_from([*"019,./-e={} \n٣", "####", r"\boxed{", r"\frac{1}{0}"])))
def test_no_text_raises(pieces):
    text = "".join(pieces)
    assert is_correct(text, text) >= is_strictly_correct(text, text)


@pytest.mark.parametrize(
    "piece", ["9", "1,111", ",111", "#", "#### ", r"\boxed{", r"\frac{1", "answer is ", " ", "1e9"]
)
def test_huge_degenerate_text_is_wrong(piece):
    """At this length a quadratic pattern would never finish."""
    assert not is_correct("1" + piece * (200_000 // len(piece)), "7")
