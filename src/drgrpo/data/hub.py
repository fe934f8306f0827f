"""Data sets from the Hugging Face Hub, through `datasets`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub import errors

from drgrpo.config.data import DatasetConfig
from drgrpo.data.limits import check_size
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_SUBSETS = {"openai/gsm8k": "main"}
TIMEOUT_SECONDS = 10


def load_from_hub(name: str, config: DatasetConfig) -> tuple[dict[str, Any], str]:
    """The data set's splits and the commit that they came from."""
    subset = config.subset or DEFAULT_SUBSETS.get(name)
    # One request first: with no connection, `datasets` itself retries for a long time.
    try:
        api = huggingface_hub.HfApi()
        commit = str(api.dataset_info(name, revision=config.revision, timeout=TIMEOUT_SECONDS).sha)
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name} has no revision {config.revision}: check dataset.revision"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a local path nor a data set that the hub shows you: check `data`, "
            "or log in with `hf auth login`"
        ) from None
    except Exception as error:  # which the hub's HTTP client raises depends on its version
        return _from_cache(name, subset, config.revision, type(error).__name__)

    try:
        builder = datasets.load_dataset_builder(name, subset, revision=commit)
        listed = sum(split.num_examples for split in (builder.info.splits or {}).values())
        check_size(name, size=builder.info.download_size or 0, problems=listed)
        builder.download_and_prepare()
        return dict(builder.as_dataset()), commit
    except UserError:
        raise
    except Exception as error:  # `datasets` has no common base for its failures
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"cannot load {name}; check `data` and dataset.subset: {cause}") from error


def _from_cache(
    name: str, subset: str | None, revision: str | None, cause: str
) -> tuple[dict[str, Any], str]:
    unreachable = f"{name} is not a local path, and the hub cannot be reached ({cause})"
    remedy = "set `data` to a local file or folder, or to `generated`"
    try:
        with _offline():
            builder = datasets.load_dataset_builder(name, subset)
            splits = dict(builder.as_dataset())
    except (OSError, ValueError):
        raise UserError(f"{unreachable}: {remedy}") from None
    commit = Path(builder.cache_dir).name
    if revision and not commit.startswith(revision):
        raise UserError(f"{unreachable}; the cached copy is {commit}, not dataset.revision")
    log.warning("The hub cannot be reached: using the cached copy of %s at %s", name, commit)
    return splits, commit


@contextmanager
def _offline() -> Iterator[None]:
    """`datasets` reads its environment once, on import, and has no argument for this."""
    before, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = before
