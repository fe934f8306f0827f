import gzip
import re

import datasets
import pytest

from drgrpo.config.data import DatasetConfig
from drgrpo.data.sources import read_source
from drgrpo.errors import UserError


@pytest.fixture
def read_folder(tmp_path):
    """Each file holds one problem, whose question is the file's name."""

    def run(*names, **settings):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"question,answer\n{name},1\n")
        splits = read_source(str(tmp_path), DatasetConfig(**settings)).splits
        return {split: [problem.question for problem in splits[split]] for split in splits}

    return run


def test_file_names_give_the_splits(read_folder, caplog):
    assert read_folder("train-1.csv", "train-0.csv", "my_dev.csv", "Test.csv", "contest.csv") == {
        "train": ["train-0.csv", "train-1.csv"],
        "validation": ["my_dev.csv"],
        "test": ["Test.csv"],
    }
    assert "Ignoring" in caplog.text


def test_a_file_that_may_be_the_test_split_is_not_replaced_unasked(read_folder):
    assert read_folder("train.csv", "dataset_info.json") == {"train": ["train.csv"]}
    with pytest.raises(UserError, match=r"holdout\.csv may be the test split"):
        read_folder("holdout.csv")
    assert read_folder(cut_test=True) == {"train": ["train.csv"]}


def test_folder_names_give_the_splits(read_folder):
    splits = read_folder("train/a.csv", "test/a.csv", ".ipynb_checkpoints/train.csv")
    assert splits == {"train": ["train/a.csv"], "test": ["test/a.csv"]}


def test_a_lone_file_is_the_training_set(read_folder):
    assert read_folder("sums.csv") == {"train": ["sums.csv"]}


def test_a_copy_of_a_hub_repository_has_subsets(read_folder):
    assert read_folder("main/train.csv", "other/train.csv") == {"train": ["main/train.csv"]}
    assert read_folder(subset="other") == {"train": ["other/train.csv"]}


def test_a_folder_named_after_a_split_is_no_subset(read_folder):
    splits = read_folder("train_data/a.csv", "test_data/a.csv")
    assert splits == {"train": ["train_data/a.csv"], "test": ["test_data/a.csv"]}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((), "holds no file"),
        (("test.csv",), "no train split"),
        (("train.csv", "test.xlsx"), r"test\.xlsx cannot be read: save it as"),
        (("train_test.csv",), "rename it"),
        (("a/train.csv", "b/train.csv"), r"dataset\.subset"),
    ],
)
def test_an_unclear_folder_is_refused(read_folder, names, cause):
    with pytest.raises(UserError, match=cause):
        read_folder(*names)


def test_reads_what_datasets_saved(tmp_path):
    table = datasets.Dataset.from_dict({"problem": ["a", "b"], "answer": [1, 2]})
    datasets.DatasetDict(train=table, test=table.select([1])).save_to_disk(tmp_path)
    splits = read_source(str(tmp_path), DatasetConfig()).splits
    assert {name: [p.answer for p in splits[name]] for name in splits} == {
        "train": ["1", "2"],
        "test": ["2"],
    }


@pytest.mark.parametrize("data", ["data/gone.csv", "./gone", "/no/such/folder"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(data):
    with pytest.raises(UserError, match="no file or folder"):
        read_source(data, DatasetConfig())


def test_a_packed_split_is_read_once(read_folder, tmp_path):
    for name in ("test.csv.gz", "train.csv.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"question,answer\npacked,1"))
    assert read_folder("train.csv", "test.xlsx") == {"train": ["train.csv"], "test": ["packed"]}


@pytest.fixture(params=["saved", "files"])
def read_tables(request, tmp_path):
    """Each table is given by its answers, and its questions hold its name."""

    def run(feature=None, cut_test=False, **answers):
        tables = datasets.DatasetDict()
        for name, values in answers.items():
            table = datasets.Dataset.from_dict({"question": [name] * len(values), "answer": values})
            tables[name] = table.cast_column("answer", feature) if feature else table
            if request.param == "files":
                tables[name].to_parquet(tmp_path / f"{name}.parquet")
        if request.param == "saved":
            tables.save_to_disk(tmp_path)
        splits = read_source(str(tmp_path), DatasetConfig(cut_test=cut_test)).splits
        return {split: [p.question + p.answer for p in splits[split]] for split in splits}

    return run


def test_a_splits_name_may_hold_more_words(read_tables, caplog):
    assert read_tables(train_sft=[1], test_sft=[2], unlabelled=[3]) == {
        "train": ["train_sft1"],
        "test": ["test_sft2"],
    }
    assert "unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("feature", "train", "hidden"),
    [
        (None, "A", ""),
        (None, "A", None),
        (None, "A", "hidden"),
        (None, 1, -1),
        (datasets.ClassLabel(names=["A", "B"]), 0, -1),
    ],
)
def test_a_split_with_hidden_answers_is_left_out(read_tables, caplog, feature, train, hidden):
    splits = read_tables(feature, train=[train], validation=[hidden] * 10, test=[train] * 10)
    assert splits.keys() == {"train", "test"}
    assert re.search(r"validation\S* cannot be used: its answers are hidden", caplog.text)


def test_a_test_split_that_cannot_be_scored_whole_stops_the_stage(read_tables):
    with pytest.raises(UserError, match=r"test.* row 2: the answer is empty"):
        read_tables(train=[1], test=[1, None])


@pytest.mark.parametrize("hidden", [None, -1])
def test_a_test_split_with_hidden_answers_is_replaced_only_when_asked(read_tables, hidden):
    with pytest.raises(UserError, match=r"test.* cannot be scored.*dataset\.cut_test"):
        read_tables(train=[1], test=[hidden] * 10)
    assert read_tables(cut_test=True, train=[1], test=[hidden] * 10) == {"train": ["train1"]}


def test_a_test_file_in_another_folder_is_not_passed_over(read_folder):
    with pytest.raises(UserError, match=r"held/test\.csv is not beside train"):
        read_folder("main/train.csv", "held/test.csv")
    assert read_folder(cut_test=True) == {"train": ["main/train.csv"]}


def test_a_missing_answer_is_left_out_of_a_data_set_but_refused_in_a_file(tmp_path, caplog):
    table = datasets.Dataset.from_dict({"question": ["a", "b"], "answer": [1, None]})
    datasets.DatasetDict(train=table, train_extra=table).save_to_disk("saved")
    assert len(read_source("saved", DatasetConfig()).splits["train"]) == 1
    assert "leaving out 1 problems" in caplog.text
    assert "ignoring the splits train_extra" in caplog.text
    table.select([0]).to_json("files/train.jsonl")
    table.to_json("files/test.jsonl")
    with pytest.raises(UserError, match=r"test\.jsonl, line 2: the answer is empty"):
        read_source("files", DatasetConfig())
