import json

import datasets
import numpy as np
import pandas as pd
import pytest

from drgrpo.config.data import DatasetConfig, PromptConfig
from drgrpo.data import Problem, read_problems
from drgrpo.data.mappings import as_problems
from drgrpo.data.prompts import prompt_text
from drgrpo.data.sources import read_source
from drgrpo.errors import UserError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHATS = [
    [turn("system", "Be brief. "), turn("user", "1 + 1?")],
    [turn("user", "2 + 2?"), turn("assistant", "5", name="pupil"), turn("user", "Again?")],
    [turn("user", "3 + 3?")],
]
ROWS = [{"prompt": chat, "answer": 2 * n, "level": n} for n, chat in enumerate(CHATS, 1)]
WRITERS = {
    "a.jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "a.json": lambda rows, path: path.write_text(json.dumps({"data": rows})),
    "columns.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "lists.json": lambda rows, path: path.write_text(
        json.dumps(pd.DataFrame(rows).to_dict("list"))
    ),
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.fixture(params=[*WRITERS, "mappings", "Dataset"])
def read(request, tmp_path):
    def run(rows, need_answers=True):
        if request.param not in WRITERS:
            given = datasets.Dataset.from_list(rows) if request.param == "Dataset" else iter(rows)
            return as_problems(given, "problems")
        WRITERS[request.param](rows, path := tmp_path / request.param)
        return read_source(str(path), DatasetConfig(), need_answers).splits["train"]

    return run


def test_chats_arrive_whole_even_beside_the_question_that_they_were_made_from(read):
    problems = read([{"question": "bare"} | row for row in ROWS])
    assert problems == [Problem("1 + 1?", "2"), Problem("Again?", "4"), Problem("3 + 3?", "6")]
    assert [p.messages for p in problems] == CHATS
    assert [(p.original_answer, p.extra["level"]) for p in problems] == [(2, 1), (4, 2), (6, 3)]


def test_chats_need_no_other_column(read):
    problems = read([{"prompt": chat} for chat in CHATS], need_answers=False)
    assert [(p.messages, p.answer) for p in problems] == [(chat, "") for chat in CHATS]


def test_verls_layout_is_read_as_it_is(read):
    row = {
        "data_source": "sums",
        "prompt": CHATS[0],
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"question": "bare", "answer": "a worked solution"},
    }
    (problem,) = read([row])
    assert (problem.messages, problem.answer, problem.original_answer) == (CHATS[0], "2", None)
    assert problem.extra["extra_info"] == row["extra_info"]


def test_reward_functions_can_take_any_answer(read):
    rows = [{"prompt": "Sort 2, 1", "answer": [1, 2]}, {"prompt": "A poem", "answer": None}]
    problems = read(rows, need_answers=False)
    assert [(p.answer, p.original_answer) for p in problems] == [("[1, 2]", [1, 2]), ("", None)]


@pytest.mark.parametrize("last", [{}, {"prompt": [turn("user", "A poem")]}])
def test_the_last_row_does_not_decide_whether_lone_messages_are_questions(last, tmp_path):
    WRITERS["a.jsonl"](
        [{"prompt": [turn("user", "1 + 1?")], "answer": 2}, last], tmp_path / "a.jsonl"
    )
    problems = read_source("a.jsonl", DatasetConfig(), need_answers=False).splits["train"]
    assert {problem.bare for problem in problems} == {True}


def test_without_rewards_a_missing_answer_names_both_remedies(tmp_path):
    WRITERS["a.jsonl"]([{"prompt": CHATS[0]}], tmp_path / "a.jsonl")
    with pytest.raises(UserError, match=r"line 1: .*dataset\.answer_column, or reward\.functions"):
        read_problems(tmp_path / "a.jsonl")


def test_text_parts_and_tool_calls_are_taken():
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    chat = [turn("user", [{"type": "text", "text": "1 + 1?"}]), call, turn("tool", "2")]
    (problem,) = as_problems([{"prompt": chat}], "problems")
    assert problem.question == "1 + 1?"
    assert problem.messages == [turn("user", "1 + 1?"), call | {"content": ""}, chat[2]]


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([{"from": "human", "value": "Hi"}], "message 1 .* `role`"),
        ([turn("user", "Hi"), turn("User", "Hi")], "message 2 .* `role`"),
        ([turn("user", "Hi"), "Hi"], "message 2 .* `role`"),
        ([{"role": "user", "text": "Hi"}], "message 1 .* `content`"),
        ([turn("user", [{"type": "image"}])], "message 1 .* `content`"),
        ([turn("system", "\ud83d"), turn("user", "Hi")], "message 1 .* surrogate"),
        ([turn("user", " ")], "the user's last message is empty"),
        ([turn("system", "Hi")], ".*end it with the user's turn"),
        ([turn("user", "1?"), *[turn("assistant", "2")] * 2], ".*end it with the user's turn"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_place(chat, cause, tmp_path):
    rows = [ROWS[0], {"prompt": chat, "answer": 1}]
    WRITERS["a.jsonl"](rows, tmp_path / "a.jsonl")
    with pytest.raises(UserError, match=f"line 2: {cause}"):
        read_problems(tmp_path / "a.jsonl")
    for given in (rows, [ROWS[0], Problem("Hi", 1, messages=chat)]):
        with pytest.raises(UserError, match=rf"problems\[1\]: {cause}"):
            as_problems(given, "problems")


def test_a_chat_flattened_to_text_is_refused(tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"line 2: .*a chat written as text"):
        read_problems(tmp_path / "a.csv")


def test_a_programs_text_is_taken_as_it_is_and_its_prompt_is_asked():
    rows = [{"question": "q", "answer": "1,080.0", "prompt": " p "}, {"prompt": "p", "answer": 0}]
    first, second = as_problems(rows, "problems")
    assert (first, first.extra) == (Problem(" p ", "1,080.0"), {"question": "q"})
    assert (second, second.original_answer) == (Problem("p", "0"), 0)
    with pytest.raises(UserError, match=r"validation\[0\] is .*expected a Problem"):
        as_problems([("2 + 2?", 4)], "validation")


@pytest.mark.parametrize(
    ("feature", "value", "answer", "original"),
    [
        (datasets.Value("float32"), 0.1, "0.1", 0.1),
        (datasets.Value("float16"), np.float16(0.1), "0.1", 0.1),
        (datasets.Value("float64"), 2**-15, "0.000030517578125", 2**-15),
        (datasets.ClassLabel(names=["A", "B"]), 0, "A", 0),
    ],
)
def test_a_typed_answer_keeps_its_meaning(feature, value, answer, original, tmp_path):
    features = datasets.Features(question=datasets.Value("string"), answer=feature)
    table = datasets.Dataset.from_dict({"question": ["q"], "answer": [value]}, features)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        (problem,) = read_source(name, DatasetConfig()).splits["train"]
        assert (problem.answer, problem.original_answer) == (answer, original)
    (problem,) = as_problems(table, "problems")
    assert problem.original_answer == original
    assert problem.answer == ("A" if answer == "A" else str(original))


def test_a_lone_message_reaches_rewards_as_one_however_it_is_given(read):
    (problem,) = read([{"prompt": CHATS[2], "answer": 6}])
    assert prompt_text(problem, PromptConfig(template="{question}")) == CHATS[2]


@pytest.mark.parametrize(
    ("cell", "answer", "original"),
    [
        (r"So it is $\boxed{7}$.", "7", r"So it is $\boxed{7}$."),
        ("3 + 4\n#### 7", "7", "3 + 4\n#### 7"),
        ("1,080.0", "1080", "1,080.0"),
        (4, "4", 4),
        ("Paris", "Paris", None),
    ],
)
def test_the_original_answer_is_the_whole_cell(cell, answer, original, tmp_path):
    WRITERS["a.jsonl"]([{"question": "q", "answer": cell}], tmp_path / "a.jsonl")
    (problem,) = read_problems("a.jsonl")
    assert (problem.answer, problem.original_answer) == (answer, original)
