import asyncio
import json
import pickle
import sys
import threading
from pathlib import Path

import pytest
from pydantic import ValidationError

from drgrpo.config.reward import RewardConfig
from drgrpo.config.task_files import reward_files
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.loading import load_function
from drgrpo.rewards.scoring import Rewards

PROBLEMS = [
    Problem("one?", 1, {"level": 10}, original_answer=1),
    Problem("two?", "2", {"level": 20}),
]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def load(source, **entry):
    Path("mine.py").write_text(source)
    return Rewards(RewardConfig(functions=[{"function": "mine.py:f", **entry}]))


def score(source, **entry):
    rewards = load(source, **entry)
    return rewards(PROBLEMS, ["p1", "p2"], ["#### 1", "oops"], [[5], [6, 7]], [True] * 2, step=3)


def returning(expression):
    return f"def f(prompts, completions, **kwargs):\n    return {expression}\n"


def test_the_total_is_weighted_and_each_part_is_not():
    scores = score(returning("[2, 4]"), weight=0.5)
    assert scores.total == [2, 2]
    assert scores.parts == {"answer": [1, 0], "f": [2, 4]}


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("[len(text) for text in completions]", [6, 4]),
        ("[text == 'p2' for text in prompts]", [0, 1]),
        ("[len(ids) for ids in kwargs['completion_ids']]", [1, 2]),
        ("kwargs['level']", [10, 20]),
        ("[int(a) + int(s) for a, s in zip(kwargs['answer'], kwargs['solution'])]", [2, 4]),
        ("[kwargs['trainer_state'].global_step] * 2", [3, 3]),
        ("[a == b for a, b in zip(kwargs['original_answer'], (1, '2'))]", [1, 1]),
        ("__import__('numpy').array([0.5, 1])", [0.5, 1]),
    ],
)
def test_functions_are_called_as_trl_calls_them(expression, values):
    assert score(returning(expression)).parts["f"] == values


def test_a_logged_metric_is_the_mean_of_its_values_and_hides_no_reward():
    source = """
def f(log_metric):
    for value in (1, 2, 9):
        log_metric("seen", value)
    log_metric("f", 7)
    return [1, 2]
"""
    assert score(source).parts == {"answer": [1, 0], "f": [1, 2]}
    assert score(source).logged == {"seen": 4, "f_logged": 7}


LIMITED = """
import asyncio
limit = asyncio.Semaphore(1)

async def judge(text):
    async with limit:
        await asyncio.sleep(0)
        return len(text)

async def f(completions):
    return await asyncio.gather(*map(judge, completions))
"""


def test_async_functions_share_one_loop_across_steps_runs_and_a_notebooks_own_loop():
    async def in_a_notebook():
        return score(LIMITED)

    for scores in (score(LIMITED), score(LIMITED), asyncio.run(in_a_notebook())):
        assert scores.parts["f"] == [6, 4]


@pytest.mark.parametrize(
    "source",
    [
        "def f(): sys.exit(0)",
        "def f(): raise SystemExit",
        "def f(): yield sys.exit('done')",
        "async def f(): sys.exit(0)",
        "async def g(): sys.exit(0)\nasync def f(): await asyncio.gather(g(), g())",
    ],
)
def test_a_function_that_exits_is_named_and_harms_no_later_run(source):
    with pytest.raises(UserError, match=r"function f raised SystemExit .* at mine\.py:2"):
        score(f"import asyncio, sys\n{source}")
    assert score(LIMITED).parts["f"] == [6, 4]


def test_chat_prompts_give_each_function_its_own_messages_as_in_trl():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one?"}]
    seen = []

    def meddles(prompts):
        prompts[0][0]["content"] = "edited"
        return [0]

    def reads(prompts, completions, level):
        seen.extend([prompts, completions, level])
        return [0]

    scores = Rewards(RewardConfig(), [meddles, reads])(PROBLEMS[:1], [chat], ["1"], [[5]], [True])
    assert seen == [[chat], [[{"role": "assistant", "content": "1"}]], [10]]
    assert chat[0]["content"] == "Be brief." and scores.total == [1]


@pytest.mark.parametrize("value", [4, 2.5, True, [1, 2], "So it is 4."])
def test_an_answer_is_text_and_equals_the_datas_value(value):
    def compares(answer, solution):
        for each in (answer[0], solution[0], pickle.loads(pickle.dumps(answer[0]))):
            assert (each == value, value == each, each != value) == (True, True, False)
            assert each == "4" and each in {"4"} and each in [value] and each.strip() == "4"
            assert each != 5 and each != "5" and json.dumps(each) == '"4"'
        return [1]

    problem = Problem("?", "4", original_answer=value)
    assert Rewards(RewardConfig(), [compares])([problem], ["p"], [""], [[]], [True]).total == [1]


def test_each_completion_has_its_own_copy_of_every_value():
    def pops(nums, board, original_answer, prompts, lock):
        edited = zip(nums, board, original_answer, prompts, strict=True)
        return [n.pop() + b["row"].pop() + a.pop() + p[0]["tags"].pop() for n, b, a, p in edited]

    extra = {"nums": [1, 2], "board": {"row": [10, 20]}, "lock": threading.Lock()}
    problem = Problem("?", "", extra, original_answer=[100, 200])
    chat = [{"role": "user", "content": "?", "tags": [1000, 2000]}]
    rewards = Rewards(RewardConfig(), [pops, pops])
    for _ in range(2):
        assert rewards([problem] * 2, [chat] * 2, [""] * 2, [[]] * 2, [1] * 2).total == [4444] * 2
    assert extra["nums"] == [1, 2]


@pytest.mark.parametrize("name", ["mine.py", "json.py", "my-rewards.v2.py"])
def test_a_file_of_any_name_may_use_a_spawned_pool(name):
    Path(name).write_text(
        "from concurrent.futures import ProcessPoolExecutor\n"
        "from multiprocessing import get_context\n"
        "def size(text): return len(text)\n"
        "def f(texts):\n"
        "    with ProcessPoolExecutor(1, get_context('spawn')) as pool:\n"
        "        return list(pool.map(size, texts))\n"
    )
    Path("elsewhere").mkdir()
    Path(name).rename(f"elsewhere/{name}")
    assert load_function(f"elsewhere/{name}:f", "reward.functions")(["ab", "c"]) == [2, 1]


@pytest.mark.parametrize("spec", ["mine.py", "gone.py:f", "mine.py:g", "no_such_module:f"])
def test_an_error_in_loading_names_the_setting(spec):
    Path("mine.py").write_text("def f(): return 3")
    assert load_function("mine.py:f", "update.loss")() == 3
    with pytest.raises(UserError, match=r"^update\.loss: "):
        load_function(spec, "update.loss")


def test_a_function_written_for_chat_data_gets_messages():
    source = returning("[len(completion[0]['content']) for completion in completions]")
    assert score(source, messages=True).parts["f"] == [6, 4]
    assert score(source).parts["f"] == [6, 4]
    assert load(source)(PROBLEMS, ["p"] * 2, ["", "1"], [[]] * 2, [True] * 2).parts["f"] == [0, 1]


def test_a_function_that_trips_over_what_the_model_wrote_is_not_switched_to_messages():
    source = """
import json

def grade(text):
    try:
        parsed = json.loads(text)
    except Exception:
        return 0
    return parsed["total"]

def f(completions):
    return [grade(text) for text in completions]
"""
    with pytest.raises(UserError, match=r"""raised TypeError .* on the completion '"two"'"""):
        load(source)(PROBLEMS, ["p"] * 2, ['{"total": 1}', '"two"'], [[]] * 2, [True] * 2)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            returning("[int(text[-1]) for text in completions]"),
            r"function f raised ValueError .* at mine\.py:2 on the completion 'oops' .* 'two\?'",
        ),
        (returning("[__import__('json').loads('')]"), r"JSONDecodeError .* at mine\.py:2"),
        (returning("[__import__('numpy').ones(2)] * 2"), "function f returned array"),
        (returning("[0, float('nan')]"), "function f returned nan for the completion 'oops'"),
        (returning("[float('inf'), 0]"), "function f returned inf for the completion '#### 1'"),
        (returning("['1', 0]"), "function f returned '1'"),
        (returning("[1]"), "not a list of 2 rewards"),
        (returning("1.0"), "not a list of 2 rewards"),
        ("def f(completions, levl): ...", "function f needs 'levl'.*level"),
        ("def g(): ...", "mine.py has no function f"),
        ("def f(:", r"importing mine\.py raised SyntaxError .*line 1"),
        ("import sys; sys.exit(0)", r"importing mine\.py raised SystemExit"),
        ("import not_installed", "ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_is_named_in_one_line(source, cause):
    with pytest.raises(UserError, match=cause) as caught:
        score(source)
    assert "\n" not in str(caught.value)


def test_a_bad_name_is_refused():
    with pytest.raises(ValidationError, match="must look like"):
        RewardConfig(functions=["mine.py"])
    with pytest.raises(UserError, match=r"no file .*gone\.py"):
        Rewards(RewardConfig(functions=["gone.py:f"]))


@pytest.mark.parametrize("functions", [len, "mine.py:f", ["someone/reward-model"]])
def test_rewards_that_are_no_list_of_functions_are_refused(functions):
    with pytest.raises(UserError, match=r"`rewards` .* functions"):
        Rewards(RewardConfig(), functions)


def test_an_edit_takes_effect():
    assert [score(returning(f"[{n}, 0]")).parts["f"][0] for n in (1, 2)] == [1, 2]


def test_a_functions_files_include_the_neighbours_that_it_imports():
    Path("my_task").mkdir()
    Path("my_task/scoring.py").write_text("import re\nfrom .scale import N\ndef f(): return [N]")
    Path("my_task/scale.py").write_text("N = 9")
    Path("my_task/unused.py").touch()
    config = RewardConfig(functions=["my_task.scoring:f"])
    assert sorted(reward_files(config)) == [Path("my_task/scale.py"), Path("my_task/scoring.py")]
    assert Rewards(config)(PROBLEMS[:1], ["p"], [""], [[]], [True]).total == [9]
