import json
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drgrpo.answers import final_answer, find_number, is_correct, is_strictly_correct
from drgrpo.answers.grading import mentions
from drgrpo.rewards.checkers import is_right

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


# An answer, the references that it matches, and some that it must not.
ANSWERS = [
    # mixed numbers and fractions
    (r"3\frac{1}{2}", ["3.5", "7/2", "3 1/2"], ["3", "15.5", "1.5", "0.5", "2"]),
    ("3 1/2", ["3.5", r"3\frac12"], ["3", "15.5", "0.5"]),
    (r"-2\,\dfrac34", ["-2.75"], ["-1.25", "-2", "2.75"]),
    ("3½ cups", ["3.5"], ["3", "15.5"]),
    ("3 and 1/2", ["3.5"], ["3", "0.5"]),
    ("-¾", ["-0.75"], ["0.75"]),
    (r"\frac12", ["0.5"], ["12", "1", "2"]),
    (r"\tfrac 1{20}", ["0.05"], ["120"]),
    (r"\frac{1.5}{-3}", ["-0.5"], ["0.5", "3"]),
    (r"\frac{1,000}{8}", ["125"], ["1"]),
    ("80 / 16", ["5"], ["80", "16"]),
    # separators, degrees, units and notes
    ("45", [r"45^\circ", r"45^{\circ}", "45°", "45 degrees", r"$45^\circ$"], ["45^2", "45x"]),
    (r"45^\circ", ["45", "45°", "45 degrees"], ["4"]),
    ("45°C", ["45", "45 °C"], ["45°F"]),
    ("12,500", [r"12,\! 500", r"12,\!500", "12 500", "12\u202f500", r"12\ 500"], ["12", "500"]),
    ("12 500", ["12500"], ["12", "500"]),
    ("1,20,000", ["120000"], ["1", "20000"]),
    (
        "7",
        ["7 (apples)", "7 apples", r"7\text{ cm}^2", "7 km/h"],
        ["7 or 8", "7 (x+1)", "7 x", "7 July"],
    ),
    ("7 red apples", ["7", "7 (apples)", "7 apple"], ["7 pears"]),
    ("5 km", ["5", r"5\,\text{km}"], ["5 m", "5000"]),
    (r"18 \text{ cm}^2", ["18"], ["2", "324"]),
    ("€18", ["18"], ["1"]),
    ("**18**", ["18"], ["1"]),
    # printed floats
    ("1.1", ["1.0999999999999999", "1.1000000000000001"], ["1.11", "1.0999", "1.100000001"]),
    ("1.11", ["1.11"], ["1.0999999999999999"]),
    ("435", ["434.99999999999994"], ["434.9999"]),
    ("1/3", ["0.3333333333333333"], ["0.33"]),
    ("0.0000002", ["2e-7", r"2\times10^{-7}"], ["0.0000001", "0"]),
    ("1.0000002", ["1.0000002"], ["1.0000001", "1"]),
    ("1234567890123456.5", ["1234567890123456.5"], ["1234567890123456"]),
    # the first number is not the answer
    ("5 million", ["5000000", "5 million"], ["5"]),
    ("$1.2 Billion", ["1,200,000,000"], ["1.2"]),
    ("25k", ["25000"], ["25"]),
    ("3 or 4", ["3 or 4"], ["3", "4"]),
    ("3 pens, or maybe 4 pens", [], ["3", "4"]),
    ("3 (or 4)", [], ["3", "4"]),
    ("x = 3 or x = 4", [], ["3", "4"]),
    ("between 3 and 4", [], ["3", "4"]),
    ("3 to 4", [], ["3", "4"]),
    ("3, 4", ["3,4"], ["3", "4", "34"]),
    ("(3, 4)", ["(3,4)"], ["3", "4", "(4,3)"]),
    ("80 38", [], ["80", "38", "118"]),
    ("2:30", ["2:30"], ["2", "30"]),
    ("2 hours 30 minutes", [], ["2", "30"]),
    ("5'3\"", [], ["5", "3"]),
    ("10-3", [], ["10", "3", "-3"]),
    ("10 minus 3", [], ["10", "3"]),
    (r"6 \times 3", [], ["6", "3"]),
    ("2^10", [], ["2", "10"]),
    ("2²", [], ["2"]),
    ("2x + 1", ["2x+1"], ["2", "1"]),
    ("2π", [], ["2"]),
    ("2 thirds", [], ["2"]),
    ("1.2.3", [], ["1.2", "3"]),
    ("3/4/2020", [], ["0.75", "2020"]),
    (r"0.\overline{3}", [], ["0", "3"]),
    (r"\sqrt{3}", [], ["3"]),
    (r"\frac{\pi}{2}", [r"\dfrac{\pi}2", r"\pi/2"], ["2"]),
    # but it is, when the rest explains or repeats it
    ("18 dollars for 2 days", ["18"], ["2"]),
    ("18 (9 eggs at $2)", ["18"], ["9", "2"]),
    ("18. 9 eggs were sold", ["18"], ["9"]),
    ("0.5 or 1/2", ["0.5"], ["2"]),
    ("25% or 0.25", ["25"], ["2"]),
    ("120 minutes, or 2 hours", ["120"], ["2"]),
    ("2:00 pm", ["2"], ["0", "2:00 am"]),
    ("10 - 3 = 7", ["7"], ["10", "3"]),
    ("(3 + 4) * 2 = 7 * 2 = 14", ["14"], ["3", "7"]),
    ("5 pens + 3 pens = 8 pens", ["8"], ["5", "3"]),
    # words
    ("ABC", ["abc", r"\text{ABC}"], ["ACB"]),
    (r"\text{east}", ["East"], ["seat"]),
    ("on", ["On."], ["no"]),
    ("new york", ["New York"], ["york new"]),
    (r"\triangle ABC", [r"\triangle ABC"], [r"\triangle ACB"]),
    (r"\sqrt{x+1}", [r"\sqrt{x + 1}"], [r"\sqrt{x}+1"]),
]
FRAMES = {"hashes": "#### @", "boxed": r"So $\boxed{@}$.", "tags": "<answer>\n@\n</answer>"}


@pytest.mark.parametrize("checker", ["builtin", "math_verify"])
def test_an_answer_matches_its_own_value_alone_with_either_checker(checker):
    if checker == "math_verify":
        pytest.importorskip("math_verify")
    misgraded = [
        (completion, reference)
        for answer, right, wrong in ANSWERS
        for marker, frame in FRAMES.items()
        for completion in ["First 17 - 2 = 15.\n" + frame.replace("@", answer)]
        for reference in right + wrong
        for asked in (None, marker)
        if is_right(completion, reference, checker, asked) != (reference in right)
    ]
    assert misgraded == []


@pytest.mark.parametrize(
    ("completion", "number"),
    [
        ("It takes 3 1/2 hours.", 3.5),
        ("They cost $350 000.", 350000),
        ("The town has 5 million people.", 5000000),
        ("The area is 18 cm^2.", 18),
        ("That is 9/2 or 4.5.", 4.5),
        ("After day 5, 20 remain.", 20),
        ("It is 7.<|reserved_special_token_3|>", 7),
        ("The answer is 3 + 4, which is 7.", 7),
        ("The answer is 5!", 5),
        (r"\boxed{5!}", None),
        ("It is 3 or 4.", None),
        ("She arrives at 2:30.", None),
        # headings
        ("#### 1. Add them\nThe total is 16.", 16),
        ("#### **2) Multiply**\n\n8 * 2 = 16", 16),
        ("#### 1: Add them\n#### 2: Check\nIt is 16.", 16),
        ("#### 1.2 Add the rest\nIt is 16.", 16),
        ("#### 3 - Add the rest\nIt is 16.", 16),
        ("#### 1st step\nIt is 16.", 16),
        ("#### 16\n#### 2. Check\n16 - 9 = 7", 16),
        ("Answer:\n1. Add them.\n2. The total is 16.", 16),
        ("#### 1. That is all.", 1),
        ("#### 18. She sells 9.\nCheck: 18 / 2 = 9", 18),
        ("The answer is 1. One is left.\nShe began with 5.", 1),
        # a problem that the model made up
        ("#### 18\n\nQuestion: Tom has 2 bags of 3. How many?\n2 * 3 = 6\n#### 6", 18),
        ("#### 18\nTom has 2 bags of 3. How many has he?\n#### 6", 18),
        ("#### 18\nTom has two bags. But he finds four. How many now? Let's see.\n#### 6", 18),
        ("#### 18\nHe ran 2 laps of 3 minutes. How long did it take?\n#### 6", 18),
        ("#### 18 Q: What is 2 * 3? A: The answer is 6.", 18),
        ("#### 18\nThe answer is: 18\n[Question]Double 3.\n#### 6\nThe answer is: 6", 18),
        ("#### 18\n#### Problem 2\nFind 2 * 3.\n#### 6\nProblem 3: Find 2 + 2.\n#### 4", 18),
        (r"\boxed{18}.Human: Double 3. Assistant: \boxed{6}", 18),
        ("<answer>18</answer><|im_start|>user\nDouble 3.<answer>6</answer>", 18),
        ("The answer is 18.\n\nTom has 2 bags of 3. How many?\nThe answer is 6.", 18),
        ("#### 5\nNo, wait.\n#### 18\nQuestion: What is 2 * 3?\n#### 6", 18),
        # a correction, or a model's questions to itself
        ("#### 18\nIs that right? No: 2 * 3 = 6.\n#### 6", 6),
        ("#### 18\nWait, how many bags were there? Only 2.\n#### 6", 6),
        ("#### 18\nBut how many are left after 12 go?\n#### 6", 6),
        ("#### 18\nWhat about the 12 that broke?\n#### 6", 6),
        ("#### 18\nI misread.\nQuestion: how many of the 18 are left?\n#### 6", 6),
        ("#### Problem\nTom has 2 bags of 3. How many?\n#### 6", 6),
        ("How many bags? The answer is 2.\nHow many at 3 a bag? The answer is 6.", 6),
        ("<think>The answer is 18. What is 2 * 3?</think>\n#### 6", 6),
    ],
)
def test_which_number_is_the_answer(completion, number):
    assert find_number(completion) == number


def test_a_made_up_question_does_not_replace_a_text_answer():
    completion = "#### Paris\n\nQuestion: And of Italy?\n#### Rome"
    assert is_strictly_correct(completion, "Paris") and not is_correct(completion, "Rome")
    assert is_correct("#### Problem\nQuestion: Of Italy?\n#### Rome", "Rome")
    assert is_correct("<answer>The answer is Rome</answer>", "Rome")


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


numbers = st.integers(1, 10**7)


@given(numbers, st.fractions(0, 1, max_denominator=99).filter(lambda part: 0 < part < 1))
def test_a_mixed_number_is_its_sum(whole, part):
    top, bottom = part.as_integer_ratio()
    for spelling in (f"{whole} {top}/{bottom}", rf"{whole}\frac{{{top}}}{{{bottom}}}"):
        assert find_number(f"#### {spelling}") == whole + part
        assert find_number(rf"\boxed{{-{spelling}}}") == -whole - part


@given(numbers, st.integers(1, 6))
def test_a_printed_float_is_its_decimal_and_not_the_next(digits, places):
    exact, following = (Decimal(n).scaleb(-places) for n in (digits, digits + 1))
    for reference in (f"{float(exact):.17g}", repr(digits * 0.1**places)):
        assert is_correct(f"#### {exact}", reference)
        assert not is_correct(f"#### {following}", reference)


@given(numbers, st.integers(1, 9), st.sampled_from([" or ", ", ", " and ", " to ", "-", ":", "^"]))
def test_two_numbers_are_neither(first, more, between):
    for frame in FRAMES.values():
        assert find_number(frame.replace("@", f"{first}{between}{first + more}")) is None


@given(numbers, numbers, st.sampled_from([*FRAMES.values(), "The answer is @."]))
def test_a_correction_counts_and_a_new_question_does_not(first, second, frame):
    a, b = (frame.replace("@", str(number)) for number in (first, second))
    assert find_number(f"{a}\nSorry, that was wrong.\n{b}") == second
    assert find_number(f"{a}\nAnn has {second} pens. How many has she?\n{b}") == first


PIECES = [*"0129,./-e={}() \n٣½²?:^k", "####", r"\boxed{", r"\frac", " or ", "1e999", "answer is"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_no_text_raises(pieces):
    text = "".join(pieces)
    assert is_correct(text, text) >= is_strictly_correct(text, text)


@pytest.mark.parametrize(
    "piece",
    [
        *["9", "1,111", ",111", "#", "#### ", r"\boxed{", r"\frac{1", "answer is ", " ", "1e9"],
        *[" 111", "how ", "1=", "#### 1. a\n", "#### 1\nwhat?", "^{a+", "$", "**", "{", "(A) "],
    ],
)
def test_huge_degenerate_text_is_wrong(piece):
    """At this length a quadratic pattern would never finish."""
    text = "1" + piece * (100_000 // len(piece))
    assert not is_correct(text, "7") and not is_correct(text, "B")
    assert not is_correct(f"#### 2\n{text}?\n#### 3", "7")
    assert not mentions(text, "7")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        # signs that are part of the text
        (")", [")"], [") }", "{ )"]),
        (") }", [") }", ")}", r") \}"], [")", ") } }"]),
        ("} }", ["} }"], ["}", "{ }"]),
        ("( { } )", ["({})"], ["( )"]),
        ("ab }", ["ab}"], ["ab"]),
        ("$", ["$", r"\$"], ["€", "%"]),
        ("ab$", ["ab$"], ["ab"]),
        ("ab**cd", ["ab ** cd"], ["abcd"]),
        ("ab % cd", [r"ab \% cd"], ["ab cd"]),
        # and signs that are markup
        (r"$\text{Paris}$", ["Paris"], ["{Paris}"]),
        ("**Paris**.", ["Paris", "`Paris`"], []),
        ("Paris**", ["Paris"], []),
        (r"x^{2}+\frac{a}{b}", ["x^2 + a/b"], []),
        (r"\sqrt[3]{x}", [r"\sqrt[3]x"], []),
        (r"\{a, b\}", ["{a,b}"], []),
        (r"10\% or \$5 off", ["10 or 5 off"], []),
        # options
        ("(B)", ["B", "b", "(B)", "B)"], ["C"]),
        ("B", ["(B)", r"\text{(B)}"], ["(C)"]),
        ("B) 12 cm", ["B"], ["C", "A"]),
        (r"\textbf{(B)}\ 12", ["B"], ["A"]),
        ("**B.** Paris", ["B"], ["P"]),
        ("Option B", ["B"], ["O"]),
        ("(D) Both A and B", ["D"], ["A", "B"]),
        ("(B), since it is even", ["B"], []),
        ("B (12 cm)", ["B"], ["C"]),
        ("B, because it is even", ["B"], []),
        ("B (or C)", [], ["B", "C"]),
        ("B, C", [], ["B", "C"]),
        ("f (x)", [], ["f"]),
        ("(B) or (C)", [], ["B", "C"]),
        ("B) 12 cm, or C", [], ["B", "C"]),
        ("A) 1 B) 2 C) 3", [], ["A", "B", "C"]),
        ("A. 1 B. 2", [], ["A", "B"]),
        ("A car", [], ["A"]),
        ("B.C.", [], ["B"]),
        ("(x) + 1", [], ["x"]),
    ],
)
@pytest.mark.parametrize("checker", ["auto", "math_verify"])
def test_text_keeps_its_signs_and_an_option_its_letter(checker, answer, right, wrong):
    for completion in (f"So:\n#### {answer}", f"<answer>{answer}</answer>", f"So:\n{answer}"):
        matched = [each for each in right + wrong if is_right(completion, each, checker, None)]
        assert matched == right


def test_options_that_are_only_said_again_pick_none():
    assert not is_correct("Which is it?\nA) 10 cm\n\nB) 12 cm", "B")
    assert is_correct("A) 10 cm\nB) 12 cm\nThe answer is B) 12 cm", "B")


@pytest.mark.parametrize("form", ["%s", "It is %s long.", "#### %s", "\\boxed{%s}"])
def test_a_measure_counts_in_any_spelling_marked_or_not(form):
    for said in ("12 m", "12 meters", "12 Metres", "12"):
        assert is_correct(form % said, "12 m")
    for said in ("12 cm", "12 km", "12 feet"):
        assert not is_correct(form % said, "12 m")
        assert is_correct(form % said, "12")
    for said in ("12cm", "12 cm", "12", "12 mm"):
        assert is_correct(form % said, "12cm") == (said != "12 mm")
