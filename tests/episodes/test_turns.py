"""What an episode of several turns holds, and what goes wrong in one."""

import asyncio
import copy
import threading
from contextlib import ExitStack

import pytest
import torch

from drgrpo import EndEpisode, UserError
from drgrpo.config.load import load_config
from drgrpo.config.update import UpdateConfig
from drgrpo.data import Problem
from drgrpo.episodes.environments import Environments
from drgrpo.episodes.task import Draw
from drgrpo.evaluate.answering import Answerer
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.objective import k3_divergence
from drgrpo.rewards.scoring import Rewards
from drgrpo.update.losses import LOSSES, Objective
from drgrpo.update.plan import Passes
from drgrpo.update.updater import Updater
from drgrpo.update.weights import FullWeights

PROBLEMS = [Problem("?" * n, "4", {"n": n}) for n in (1, 2)]
DRAW = Draw(group_size=5, max_new_tokens=200, temperature=1.0)


def doubling(act=lambda number: 2 * number):
    def double(number: int) -> int:
        """Doubles it.

        Args:
            number: Any.
        """
        return act(number)

    return double


@pytest.fixture(scope="module")
def task(caller):
    def make(tools=(), factory=None, problems=PROBLEMS, **settings):
        config = load_config({"model": caller, "prompt.template": "{question}"} | settings)
        made = stack.enter_context(Environments(config.environment, tools, factory))
        rewards = Rewards(config.reward, made.rewards)
        return Answerer(config, rewards, problems * 5, None, made).task

    with ExitStack() as stack:
        yield make


def play(task, draw=DRAW, **options):
    return task.play(PROBLEMS, [], draw, 0, **options)


@pytest.fixture(scope="module")
def played(task):
    return play(task([doubling()]))


@pytest.mark.parametrize("loss", LOSSES)
def test_logprobs_and_gradients_are_transformers_on_the_sampled_tokens(played, caller, loss):
    tokenizer = load_tokenizer(caller)
    vocab = len(tokenizer)
    rollout, naive = played.rollout, load_model(caller, device="cpu")
    ours, reference = copy.deepcopy(naive), copy.deepcopy(naive)
    weights = FullWeights(ours, torch.float32, True)
    with torch.no_grad():  # away from the reference, or the KL would have no slope
        for model in (ours, naive):
            model.model.layers[0].mlp.down_proj.weight *= 3
    weights.refresh()

    def scores(model):
        table = torch.zeros(*rollout.tokens.shape, vocab)
        for row, length in enumerate(rollout.lengths.tolist()):
            prompt = played.prompts[row // 5]
            ids = torch.tensor([prompt + rollout.tokens[row, :length].tolist()])
            table[row, :length] = model(ids).logits[0, len(prompt) - 1 : -1, :vocab].log_softmax(1)
        return table, table.gather(2, rollout.tokens.cpu()[..., None])[..., 0]

    # From the transcripts alone: each turn's text and its EOS are the model's, and no more.
    mask = torch.zeros(rollout.tokens.shape, dtype=torch.bool)
    for row, episode in enumerate(played.episodes):
        flags = []
        for turn in episode.turns:
            own, size = turn["role"] == "assistant", len(tokenizer.encode(turn["content"]))
            opening = f"\n<|im_start|>{turn['role']}\n" if flags else ""
            flags += [False] * len(tokenizer.encode(opening)) + [own] * (size + 1)
        flags = flags[: rollout.lengths[row]]
        mask[row, : len(flags)] = torch.tensor(flags)
    assert max(episode.counts["turns"] for episode in played.episodes) > 2
    assert [episode.tokens for episode in played.episodes] == mask.sum(1).tolist()
    start = scores(reference)[1].detach()
    torch.testing.assert_close(rollout.logprobs.cpu(), start * mask, atol=1e-4, rtol=0)

    config = UpdateConfig(loss=loss, advantage="none", kl=0.5, entropy_bonus=0.3, gradient_clip=1e9)
    rewards = torch.linspace(0, 1, 10).view(2, 5)
    rollout = type(rollout)(*(table.cpu() for table in vars(rollout).values()))
    Updater(weights, Objective(config), vocab, 1.0, False, Passes(300)).step(
        played.prompts, rollout, rewards
    )

    table, logprobs = scores(naive)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    by_row = mask / mask.sum(1, keepdim=True) / 10
    shares = {"dr_grpo": mask / (10 * 200), "grpo": by_row, "gspo": by_row}.get(
        loss, mask / mask.sum()
    )
    gain = shares * (advantages[:, None] * logprobs - 0.5 * k3_divergence(logprobs, start))
    entropy = -(table.exp() * table).sum(2)[mask].mean()
    (-gain.sum() - 0.3 * entropy).backward()
    found, expected = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (ours, naive))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("fault", ["slow", "timeout", "raised", "overlong"])
def test_a_faulty_tool_costs_only_its_own_episode(task, played, fault):
    healthy = played.episodes
    victim = next(row for row, episode in enumerate(healthy) if episode.counts["calls"])
    made, ended, others_ended, never = [], [], threading.Event(), threading.Event()
    faults = {
        "slow": lambda: others_ended.wait(20),
        "timeout": never.wait,
        "raised": lambda: 1 / 0,
        "overlong": lambda: "x" * 10**7,
    }

    class Faulty:
        def __init__(self):
            made.append(self)

        def reset(self):
            pass

        def double(self, number: int) -> int:
            """Doubles it.

            Args:
                number: Any.
            """
            return faults[fault]() if self is made[victim] else 2 * number

    def note(count):
        ended.append(count)
        if len(ended) == 9:
            others_ended.set()

    faulty = task(factory=Faulty, environment={"timeout": 1 if fault == "timeout" else 30})
    episodes = play(faulty, on_progress=note).episodes
    hurt = episodes.pop(victim)
    assert [e.turns for e in episodes] == [e.turns for e in healthy if e is not healthy[victim]]
    told = hurt.turns[1]["content"]
    if fault == "slow":
        assert told == "True"
    else:
        assert hurt.counts["failures"] == hurt.counts[f"failures_{fault}"] > 0
        assert told.startswith("{'error': ") and len(told) < 50
    if fault == "timeout":  # its environment alone is made anew
        assert not hurt.finished
        assert [e.turns for e in play(faulty).episodes] == [e.turns for e in healthy]
        assert len(made) == 11
    else:
        assert hurt.counts["turns"] > 1


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_of_different_episodes_run_side_by_side(task, is_async):
    waiting, enough = [], threading.Event()

    def meet(number):
        waiting.append(number)
        if len(waiting) == 3:
            enough.set()
        return asyncio.to_thread(enough.wait, 5) if is_async else enough.wait(5)

    told = [turn for each in play(task([doubling(meet)])).episodes for turn in each.turns]
    assert {turn["content"] for turn in told if turn["role"] == "tool"} == {"True"}


def test_a_tool_can_end_its_episode_and_turns_and_tokens_are_limited(task):
    def give_up(number):
        raise EndEpisode("Bye.")

    ended = [each for each in play(task([doubling(give_up)])).episodes if each.counts["calls"]]
    assert {(e.finished, len(e.turns), e.turns[-1]["content"]) for e in ended} == {
        (True, 2, "Bye.")
    }

    limited = play(task([doubling()], **{"environment.max_turns": 2})).episodes
    assert max(each.counts["turns"] for each in limited) == 2
    assert all(each.finished for each in limited)

    played = play(task([doubling(lambda number: "x" * 100)]), DRAW._replace(max_new_tokens=70))
    assert any(each.counts["failures_overlong"] and each.finished for each in played.episodes)
    assert any(each.counts["calls"] and not each.finished for each in played.episodes)


def test_a_column_chooses_the_environment_and_an_unknown_tool_is_counted(task):
    class Mute:
        def reset(self, **row):
            assert row.keys() == {"question", "prompt", "answer"}

        def halve(self) -> int:
            """Halves nothing."""

        def get_reward(self):
            return 7

    class Echo:
        async def reset(self):
            return " Echo!"

        async def reply(self, text):
            return None

    problems = [Problem("?", "", {"environment": name}) for name in ("mute", "echo")]
    with pytest.raises(UserError, match=r"has None as its `environment`.*\['mute', 'echo'\]"):
        task(factory={"mute": Mute, "echo": Echo})
    task = task(factory={"mute": Mute, "echo": Echo}, problems=problems, reward={"cut_off": None})
    played = task.play(problems, [], DRAW, 0)
    mute, echo = map(task.tokenizer.decode, played.prompts)
    assert "halve" in mute and "halve" not in echo and "? Echo!" in echo
    assert [each.rewards()["reward"] for each in played.episodes] == [7] * 5 + [None] * 5
    assert any(each.counts["failures_unknown"] for each in played.episodes[:5])
    assert {each.counts["turns"] for each in played.episodes[5:]} == {1}


class NoReset:
    pass


class BadReset:
    def reset(self, level):
        pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": doubling()}, "pass a list of functions"),
        ({"tools": [lambda x: x]}, "<lambda> cannot be described.*docstring"),
        ({"factory": BadReset()}, "pass a class"),
        ({"factory": NoReset}, "has no `reset`"),
        ({"factory": BadReset}, "reset raised TypeError.*'level'"),
        ({"factory": lambda: 1 / 0}, "Making an environment raised ZeroDivisionError.*test_turns"),
        ({"tools": [doubling()], "prompt.chat": False}, "need a chat template"),
        ({"tools": [doubling()], "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "has no tools"),
        ({"environment.tools": ["double"]}, "my_tools.py:name"),
    ],
)
def test_mistakes_are_named(task, given, message):
    with pytest.raises(UserError, match=message):
        play(task(**given))
