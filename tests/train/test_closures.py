"""Functions passed to `fit` count with what they close over."""

import functools
import sqlite3
import sys
from pathlib import Path

import pytest

from drgrpo.errors import UserError
from drgrpo.train.closures import Closures

SHAPES = {
    "closure": "def make(scale):\n    return lambda: scale\nf = make({})",
    "global": "SCALE = {}\ndef f(): return [SCALE for _ in 'a']",
    "helper": "SCALE = {}\ndef g(): return SCALE\ndef f(): return g()",
    "default": "def f(scale={}): return scale",
    "partial": "import functools\nf = functools.partial(lambda scale: scale, scale={})",
    "cached": "from functools import cache\nS = {}\ng = cache(lambda: S)\ndef f(): return g()",
    "table": "S = {}\nTABLE = dict(a=lambda: S)\ndef f(): return TABLE['a']()",
    "object": "class F:\n    def __call__(self): return self.s\nf = F()\nf.s = {}",
    "method": "class F:\n    s = {}\n    def g(self): return self.s\nclass G(F): ...\nf = G().g",
    "slots": "class F:\n    __slots__ = ('s',)\n    def __call__(_): ...\nf = F()\nf.s = {}",
    "module": "import mine\nS = {}\ndef f(): return mine.S",
    "library": "import torch\nS = {}\n@torch.no_grad()\ndef f(): return S",
}


@pytest.fixture
def fingerprints(monkeypatch):
    def of(source):
        module = type(sys)("mine")
        module.__file__ = str(Path("mine.py").absolute())
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        closures = Closures()
        return closures.code_of(module.f), closures.values

    return of


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_counts_however_it_is_reached(fingerprints, shape):
    one, same, other = (fingerprints(SHAPES[shape].format(value)) for value in (1, 1, -1))
    assert one == same and None not in one[1].values()
    assert one[0] == other[0]
    assert len(one[1].items() - other[1].items()) == 1


def test_code_counts_by_what_it_does(fingerprints):
    plain = fingerprints("def g(): return 1\ndef f(): return g()")
    assert plain == fingerprints(
        "\n\ndef g():\n    'Doc.'\n    return 1  # one\ndef f(): return g()"
    )
    assert plain[0] != fingerprints("def g(): return 2\ndef f(): return g()")[0]


def stop(row):
    if row["step"] == 2:
        raise RuntimeError


def scaled(scale):
    return lambda completion_ids: [scale * (1 + ids[0] % 2) for ids in completion_ids]


def signs(trained):
    return [row["reward/<lambda>"] > 0 for row in trained.metrics[1:]]


def test_a_changed_closure_never_resumes_unasked(tiny_run):
    run = functools.partial(tiny_run, steps=4)
    with pytest.raises(UserError, match="on_step"):
        run(reward=scaled(1), on_step=stop)
    with pytest.raises(UserError, match=r"scale in <lambda>.*resume=True.*resume=False"):
        run(reward=scaled(-1))
    assert signs(run(reward=scaled(-1), resume=False)) == [False] * 4
    assert not list(Path().glob("results/python/checkpoints/*/*"))


def test_a_reward_with_a_connection_resumes_when_told_to(tiny_run):
    connection, steps = sqlite3.connect(":memory:"), []

    def asks(completions):
        return [connection.execute("select length(?)", [c]).fetchone()[0] for c in completions]

    with pytest.raises(UserError, match="on_step"):
        tiny_run(reward=asks, steps=3, on_step=stop)
    with pytest.raises(UserError, match="but for connection in asks,"):
        tiny_run(reward=asks, steps=3)
    tiny_run(reward=asks, steps=3, resume=True, on_step=lambda row: steps.append(row["step"]))
    assert steps == [3]


def test_the_same_call_returns_a_finished_run_which_keeps_its_weights(tiny_run):
    first, rows = tiny_run(steps=1), []
    weights = (first.model / "model.safetensors").read_bytes()
    assert tiny_run(steps=1, on_step=rows.append) == first
    assert rows == []
    second = tiny_run(steps=1, seed=1)
    assert (first.model / "model.safetensors").read_bytes() == weights
    assert (second.model / "model.safetensors").read_bytes() != weights
