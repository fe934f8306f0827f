"""Problems that are read as training needs them."""

import itertools
import os
import random
import signal
import time
from contextlib import chdir
from pathlib import Path

import pytest

from drgrpo.errors import UserError

ASKED = []


@pytest.fixture
def run(tiny_run):
    """Notes the questions of each step, and can stop after one."""

    def run(problems, stop_after=None, **changes):
        def on_step(row):
            if row["step"] == stop_after:
                raise RuntimeError("stop")

        ASKED.clear()
        changes = {"steps": 4, "resume": True} | changes
        return tiny_run(problems=problems, reward=noting, on_step=on_step, **changes)

    return run


def noting(completion_ids, question, **_):
    if len(question) == 12:  # not validation
        ASKED.append(question[::3])
    return [sum(token < 100 for token in ids) // 2 for ids in completion_ids]


def endless():
    return ({"question": f"q{n}"} for n in itertools.count())


def curriculum():
    """Its state is a level, a generator of its own and the global one."""
    level, rng = 0, random.Random(0)

    def source(step, count, metrics):
        nonlocal level
        assert [row["step"] for row in metrics] == list(range(1, step))
        level += round(10 * metrics[-1]["reward"]) if metrics else 0
        return [
            {"question": f"{level} {rng.random():.2} {random.random():.2}"} for _ in range(count)
        ]

    return source


@pytest.mark.parametrize("make", [endless, curriculum])
def test_a_resume_is_exact(run, outputs, make, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("whole")):
        run(make())
        whole, asked = outputs(Path()), ASKED[:]
    with pytest.raises(UserError, match="step-00000002"):
        run(make(), stop_after=2)
    run(make())
    assert asked[2:] == ASKED
    assert outputs(Path()) == whole
    assert len(set(map(tuple, asked))) == 4


def test_a_stream_is_read_as_needed_and_gone_through_again_if_it_ends(run):
    stream = endless()
    run(stream, steps=2, **{"rollout.revisit": 0})
    assert ASKED == [["q0", "q1", "q2", "q3"], ["q4", "q5", "q6", "q7"]]
    assert next(stream) == {"question": "q8"}
    run(({"question": f"q{n}"} for n in range(6)), steps=3, **{"rollout.revisit": 0})
    asked, six = [*itertools.chain(*ASKED)], [f"q{n}" for n in range(6)]
    assert asked[:6] == six == sorted(asked[6:]) != asked[6:]


def test_a_finished_run_is_returned_for_the_same_stream_alone(tiny_run):
    def stream(mark):
        return ({"question": f"{mark}{n}"} for n in range(99))

    first = tiny_run(problems=stream("a"), steps=1)
    assert tiny_run(problems=stream("a"), steps=1).model == first.model
    with pytest.raises(UserError, match="but for mark"):
        tiny_run(problems=stream("b"), steps=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"At step 2, the source raised ZeroDivisionError .* test_feeds.py:\d+"),
        (lambda: None, "returned None, not a list of 4 problems"),
        (lambda: [{"question": "?"}], "returned 1 problems, but `count` is 4"),
        (lambda: ["?"] * 4, r"source's problems\[0\] is '\?'"),
        (lambda: [{"question": "?" * 600}] * 4, "prompt.max_tokens is 512"),
        (lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(60), "Stopped after step 1"),
    ],
)
def test_a_bad_source_is_named_and_a_mended_one_carries_on(run, fault, message):
    def mended(step, count, metrics):
        return [{"question": f"s{step}"}] * count

    with pytest.raises(UserError, match=f"{message}.*step-00000001"):
        run(lambda step, *rest: fault() if step == 2 else mended(step, *rest), steps=2)
    run(mended, steps=2)
    assert ASKED == [["s2"] * 4]


def test_a_prompt_that_is_too_long_is_left_out(run, caplog):
    run(lambda *_: [{"question": text} for text in ("a", "?" * 600, "b", "c")], steps=1)
    assert ASKED == [["a", "b", "c", "a"]]
    assert "such problems are left out" in caplog.text


@pytest.mark.parametrize(
    ("problems", "message"),
    [(endless, r"source\(step, count, metrics\)"), (7, "is 7"), (iter([]), "no problems")],
)
def test_what_gives_no_problems_is_named(run, problems, message):
    with pytest.raises(UserError, match=message):
        run(problems)
