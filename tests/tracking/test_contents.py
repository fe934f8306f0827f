"""Which of a run's results belong in its W&B run."""

from drgrpo.records.outcome import Outcome
from drgrpo.tracking.contents import Contents


def test_a_report_of_an_earlier_evaluation_is_left_out(run, made_up):
    before = Contents(run)
    made_up.evaluation(made_up.rows(20, 4), made_up.rows(20, 1))
    after = Contents(run)

    assert before.records.keys() - after.records.keys() == {"report"}
    assert after.training == before.training
    assert after.summary()["after"]["lenient"]["accuracy"] == 100


def test_data_that_the_training_did_not_read_is_left_out(run, made_up):
    made_up.stage("prepare_data", files={"test.jsonl": [{"question": "Another?"}]})
    assert "train" in Contents(run).records
    assert not Contents(run).records.keys() & {"prepare_data", "evaluate", "report"}


def test_a_training_from_python_stands_alone(made_up):
    made_up.stage("prepare_data", files={"test.jsonl": [{"question": "Left over?"}]})
    samples = [{"step": 1, "completion": "four", "reward": 1.0, "reward/short": 0.5}]
    made_up.stage("train", files={"samples.jsonl": samples})
    contents = Contents(made_up.config.folder("train").parent)

    assert list(contents.records) == ["train"]
    assert contents.tables() == {"samples": samples}


def test_the_config_holds_the_settings_that_the_scores_were_made_with(run, made_up):
    evaluation = made_up.config.evaluation.model_copy(update={"max_new_tokens": 7})
    config = made_up.config.model_copy(update={"evaluation": evaluation, "steps": 1})
    made_up.stage("evaluate", needs=["train"], config=config)

    shown = Contents(run).config
    assert (shown["steps"], shown["evaluation"]["max_new_tokens"]) == (30, 7)


def test_a_deleted_plot_costs_nothing_else(run):
    (run / "report/ladder.png").unlink()
    assert Contents(run).files().keys() == {"plots/learning", "report"}


def test_two_stages_that_use_one_name_are_both_shown(made_up):
    for stage in ("ablation", "sweep"):
        made_up.stage(stage, Outcome(details={"seeds": stage}), {"curves.png": stage})
    contents = Contents(made_up.config.folder("sweep").parent)

    assert {path.read_text() for path in contents.files().values()} == {"ablation", "sweep"}
    assert {"ablation", "sweep"} <= set(contents.summary().values())
