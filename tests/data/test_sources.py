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


def test_folder_names_give_the_splits(read_folder):
    splits = read_folder("train/a.csv", "test/a.csv", ".ipynb_checkpoints/train.csv")
    assert splits == {"train": ["train/a.csv"], "test": ["test/a.csv"]}


def test_a_lone_file_is_the_training_set(read_folder):
    assert read_folder("sums.csv") == {"train": ["sums.csv"]}


def test_a_copy_of_a_hub_repository_has_subsets(read_folder):
    assert read_folder("main/train.csv", "other/train.csv") == {"train": ["main/train.csv"]}
    assert read_folder(subset="other") == {"train": ["other/train.csv"]}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((), "holds no file"),
        (("test.csv",), "no train split"),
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
