import csv
import json
import shutil
from pathlib import Path

import pytest

from drgrpo.config.load import load_config
from drgrpo.config.sweep import variants
from drgrpo.errors import UserError
from drgrpo.records.inputs import Inputs
from drgrpo.records.outcome import Outcome
from drgrpo.records.provenance import describe_code
from drgrpo.records.record import write_record
from drgrpo.report.curves import across_seeds
from drgrpo.report.ranking import rank
from drgrpo.report.summary import summary as closing_lines
from drgrpo.report.sweep import ablation, sweep
from drgrpo.stages.runs import list_runs
from drgrpo.stages.table import STAGES


def finish(run, accuracy, wrong_lengths, validation=0.25):
    config = load_config({"run": run})
    rows = [{"step": 0, "validation_accuracy": validation}]
    for step, length in enumerate(wrong_lengths, 1):
        rows.append({"step": step, "seconds": step, "reward": 0.5, "accuracy": 0.5})
        rows[-1] |= {"length_wrong": length} if length else {}
    for stage in ("prepare_data", "train", "evaluate"):
        config.folder(stage).mkdir(parents=True)
    problem = {"format": 1, "question": "?", "extra": {}}
    problems = (problem | {"answer": "1" * (n < 100)} for n in range(120))
    held_out = config.folder("prepare_data") / "validation.jsonl"
    held_out.write_text("\n".join(map(json.dumps, problems)))
    (config.folder("train") / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    scores = {
        "after": {"lenient": {"accuracy": accuracy}, "strict": {"accuracy": 0}},
        "gain": {"lenient": {"points": 1}},
    }
    origin = Inputs(), describe_code()
    for stage, details in (("train", {}), ("evaluate", scores)):
        write_record(config, stage, config.folder(stage), *origin, Outcome(details=details), 0)


def summary(config, stage):
    config.folder(stage).mkdir(parents=True)
    {"sweep": sweep, "ablation": ablation}[stage](config, config.folder(stage))
    assert (config.folder(stage) / "curves.png").read_bytes().startswith(b"\x89PNG")
    with (config.folder(stage) / "summary.csv").open() as file:
        rows = list(csv.reader(file))
    assert rows[0] == ["variant", "measure", "mean", "std", "min", "max", "seeds"]
    return {(variant, measure): rest for variant, measure, *rest in rows[1:]}


def test_an_ablation_gives_each_loss_its_mean_and_spread_over_seeds():
    for seed, accuracy in enumerate([10, 20, 30]):
        finish(f"r.loss-dr_grpo.seed{seed}", accuracy, [99] * 8 + [4, 6])
        finish(f"r.loss-grpo.seed{seed}", 5, [99] * 8 + [None, 7 if seed else None])
    rows = summary(load_config({"run": "r", "sweep.seeds": [0, 1, 2]}), "ablation")
    assert rows["update.loss=dr_grpo", "test_lenient"] == ["20.0", "10.0", "10", "30", "3"]
    assert rows["update.loss=dr_grpo", "length_wrong"][0] == "5.0"
    assert rows["update.loss=grpo", "test_lenient"][:2] == ["5.0", "0.0"]
    assert rows["update.loss=grpo", "length_wrong"] == ["7.0", "0.0", "7.0", "7.0", "2"]


@pytest.mark.parametrize(
    ("validation", "verdict"),
    [
        ([0.4, 0.6], "Best by validation: update.kl=0.5, whose best run is r.kl-0.5.seed1.\n"),
        ([0.7, 0.2], "is r.kl-0.5.seed0. Its seeds overlap the runner-up's"),
        ([0.2, 0.3], "no winner: validation cannot tell update.kl=0 from update.kl=0.5."),
    ],
)
def test_a_sweep_names_its_winner_by_validation_and_not_by_the_test(validation, verdict, made_up):
    config = load_config({"run": "r", "sweep.settings": {"update.kl": [0, 0.5]}})
    for seed in (0, 1):
        finish(f"r.kl-0.seed{seed}", 90, [3])
        finish(f"r.kl-0.5.seed{seed}", 10, [3], validation[seed])
    config.folder("sweep").mkdir(parents=True)
    made_up.stage("sweep", sweep(config, config.folder("sweep")), config=config)
    lines = closing_lines(config.run_folder)
    assert verdict in lines
    (listed,) = (row for row in list_runs() if row[0] == "r")
    assert listed[3] == "sweep of 4 runs" and verdict.strip() in listed[4]
    if validation == [0.4, 0.6]:
        assert [" ".join(line.split()) for line in lines.splitlines()[2:4]] == [
            "update.kl=0.5 50.0 ± 14.1 40.6 to 59.4 10.0 ± 0.0 0.0 2",
            "update.kl=0 25.0 ± 0.0 17.5 to 34.3 90.0 ± 0.0 0.0 2",
        ]


def test_a_sweep_that_does_not_evaluate_waits_only_for_training_and_shows_no_test_score():
    config = load_config({"run": "r", "sweep": {"seeds": [0], "evaluate": False}})
    finish("r.seed0", 90, [3])
    shutil.rmtree("results/r.seed0/evaluate")
    assert STAGES["sweep"].reads(config) == [Path("results/r.seed0/train")]
    config.folder("sweep").mkdir(parents=True)
    assert rank(sweep(config, config.folder("sweep")).details).table == [
        ["variant", "validation accuracy, %", "95% interval", "minutes", "seeds"],
        ["as configured", "25.0", "17.5 to 34.3", "0.0", "1"],
    ]


def test_one_seed_has_no_spread_and_a_prompt_stays_text():
    template = r"$\nonsense{ {question}$"
    grid = {"seeds": [4], "settings": {"prompt.template": [template]}}
    config = load_config({"run": "r", "sweep": grid})
    finish(variants(config, "sweep")[0].run, 10, [3])
    assert summary(config, "sweep")[f"prompt.template={template}", "test_lenient"][1] == ""


def test_a_task_with_no_answers_is_summarised_by_the_rewards_of_the_models_kept(made_up):
    config = load_config({"run": "r", "sweep": {"seeds": [0], "settings": {"steps": [0, 2]}}})
    for member in variants(config, "sweep"):
        own = load_config(member.overrides)
        rows = [{"step": n, "seconds": n, "validation_reward": -n} for n in range(own.steps + 1)]
        training = Outcome(details={"best_step": own.steps // 2})
        made_up.stage("train", training, {"metrics.jsonl": rows}, config=own)
        means = {"after": {"mean": 3}, "gain": {"mean": own.steps}}
        made_up.stage("evaluate", Outcome(details={"rewards": {"reward": means}}), config=own)
    rows = summary(config, "sweep")
    assert {measure: row[0] for (name, measure), row in rows.items() if name == "steps=2"} == {
        "validation_reward": "-1.0",
        "test_reward": "3.0",
        "test_gain_reward": "2.0",
        "train_seconds": "2.0",
        "steps": "2.0",
    }
    assert rows["steps=0", "test_gain_reward"][0] == "0.0"
    assert rank(sweep(config, config.folder("sweep")).details).winner == "steps=0"


@pytest.mark.parametrize(
    "varied",
    [
        {"settings": {"reward.grading": ["lenient", "strict"]}},
        {"variants": {"lenient": {}, "other": {"reward": {"grading": "strict"}}}},
    ],
)
def test_a_winner_by_another_reward_is_given_with_a_warning(varied):
    config = load_config({"run": "r", "sweep": varied})
    for member in variants(config, "sweep"):
        finish(member.run, 10, [3], 0.5 if "lenient" in member.run else 0.1)
    config.folder("sweep").mkdir(parents=True)
    assert "may not measure the same" in rank(sweep(config, config.folder("sweep")).details).verdict


def test_a_sweep_runs_every_combination_with_every_seed_under_a_name_of_its_own():
    grid = {"update.kl": [0, 0.04], "prompt.template": ["a/{question}", "a?{question}"]}
    config = load_config({"sweep": {"seeds": [1, 2], "settings": grid}})
    configs = [load_config(member.overrides) for member in variants(config, "sweep")]
    assert len({config.run for config in configs}) == 8
    assert len({(c.update.kl, c.prompt.template, c.seed) for c in configs}) == 8


def test_a_named_variant_changes_several_settings_at_once_and_meets_every_value():
    named = {"base": {}, "bold": {"update": {"clip": 0.5}, "rollout.revisit": 0.25}}
    grid = {"seeds": [3], "variants": named, "settings": {"update.kl": [0, 1]}}
    config = load_config({"run": "r", "sweep": grid})
    members = {each.label: load_config(each.overrides) for each in variants(config, "sweep")}
    found = {k: (c.run, c.update.clip, c.rollout.revisit, c.update.kl) for k, c in members.items()}
    assert found == {
        "base update.kl=0": ("r.base.kl-0.seed3", 0.2, 0, 0),
        "base update.kl=1": ("r.base.kl-1.seed3", 0.2, 0, 1),
        "bold update.kl=0": ("r.bold.kl-0.seed3", 0.5, 0.25, 0),
        "bold update.kl=1": ("r.bold.kl-1.seed3", 0.5, 0.25, 1),
    }
    assert [each.run for each in variants(config, "ablation")] == [
        "r.loss-dr_grpo.seed3",
        "r.loss-grpo.seed3",
    ]


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        ({"settings": {"update.k1": [0]}}, "did you mean update.kl"),
        ({"settings": {"seed": [1]}}, "sweep.seeds"),
        ({"variants": {"a": {"seed": 1}}}, "sweep.seeds"),
        ({"variants": {"=a": {}}}, "sweep.variants.=a"),
        ({"variants": {"a": {"steps": 1}}, "settings": {"steps": [2]}}, "both set steps"),
    ],
)
def test_a_mistake_in_a_sweep_is_found_before_any_run(varied, message):
    with pytest.raises(UserError, match=message):
        [load_config(each.overrides) for each in variants(load_config({"sweep": varied}), "sweep")]


def test_a_long_curve_is_averaged_over_stretches():
    long = [{"step": step, "x": 2 * step} for step in range(1, 81)]
    steps, seeds = across_seeds([long, long], "x")
    assert (len(steps), steps[:2], seeds[:2]) == (40, [1.5, 3.5], [[3, 3], [7, 7]])
    assert across_seeds([long], "never logged") == ([], [])


def test_seeds_that_end_at_different_steps_share_their_last_point():
    runs = [[{"step": 0, "x": 1}, {"step": end, "x": x}] for end, x in ((66, 5), (70, 3))]
    assert across_seeds(runs, "x") == ([0, 68], [[1, 1], [5, 3]])
