"""Scores the model as it is on the validation problems."""

from drgrpo import ranks
from drgrpo.data import Problem
from drgrpo.episodes.episode import means
from drgrpo.episodes.task import Draw, Task
from drgrpo.evaluate.rows import reward_values


def validate(task: Task, problems: list[Problem], step: int) -> dict[str, float]:
    """The metrics after `step` steps: greedy, and for pass@k sampled at training's temperature."""
    config, mine = task.config, ranks.share(problems)
    cap, scores = config.rollout.max_new_tokens, []
    if mine:
        episodes = task.answer(mine, cap, step)
        scores = [{"accuracy": e.right, **e.counts} | reward_values(e.rewards()) for e in episodes]
    judged = (task.rewards.scorer or each["accuracy"] is not None for each in scores)
    if (k := config.train.pass_at) and any(judged):
        first = ranks.share(list(range(len(problems))))[0]
        draw = Draw(k, cap, config.rollout.temperature, config.seed, first_row=first * k)
        groups = ([each.right for each in group] for group in task.sample(mine, draw, step))
        counts = [right.count(True) for right in groups if right.count(None) < k]
        scores += [{"pass_at_k": count > 0, "avg_at_k": count / k} for count in counts]
    return {f"validation_{name}": mean for name, mean in means(ranks.gather(scores)).items()}
