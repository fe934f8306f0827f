"""Data sets from the Hugging Face Hub, through `datasets`."""

from pathlib import Path
from typing import Any

import datasets
from datasets.packaged_modules.cache.cache import Cache

from drgrpo.config.data import DatasetConfig
from drgrpo.data.limits import check_size
from drgrpo.errors import UserError

DEFAULT_SUBSETS = {"openai/gsm8k": "main"}


def load_from_hub(name: str, config: DatasetConfig) -> tuple[dict[str, Any], str]:
    """The data set's splits and the commit that they came from."""
    subset = config.subset or DEFAULT_SUBSETS.get(name)
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=config.revision)
        listed = sum(split.num_examples for split in (builder.info.splits or {}).values())
        check_size(name, size=builder.info.download_size or 0, problems=listed)
        builder.download_and_prepare()
        splits = dict(builder.as_dataset())
    except UserError:
        raise
    except Exception as error:  # `datasets` has no common base for its failures
        raise UserError(
            f"{name} is not a local path, and the hub gives no such data set "
            f"({' '.join(str(error).split()):.400}): check `data`, dataset.subset and "
            "dataset.revision, or log in with `hf auth login`"
        ) from error
    commit = Path(builder.cache_dir).name
    # With no hub, `datasets` takes its latest copy, whatever the revision.
    if isinstance(builder, Cache) and not commit.startswith(config.revision or ""):
        raise UserError(f"the cached copy of {name} is {commit}, not dataset.revision")
    return splits, commit
