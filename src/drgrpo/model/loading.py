"""Loads checkpoints by hub name or path, and says plainly why when it cannot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from drgrpo.errors import UserError
from drgrpo.model.shape import Shape


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def load_architecture(name: str, revision: str | None = None) -> Any:
    """The transformers config of a supported model. No weights are fetched."""
    with _explained(name):
        config = AutoConfig.from_pretrained(name, **_source(name, revision))
    Shape.of(config)
    return config


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    load_architecture(name, revision)
    with _explained(name):
        return AutoTokenizer.from_pretrained(name, **_source(name, revision))


def load_model(
    name: str,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Any:
    config = load_architecture(name, revision)
    with _explained(name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **_source(name, revision)
        )
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} has no weights for {missing[0]}: set `model` to a whole checkpoint."
        )
    return model.to(device or default_device()).eval()


def eos_ids(model: Any, tokenizer: Any = None) -> tuple[int, ...]:
    """Every token that ends a completion. Qwen lists its second one only for generation."""
    found: set[int] = set()
    for source in (model.config, model.generation_config, tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or ())
    return tuple(sorted(found))


def used_vocab_size(model: Any) -> int:
    """The length of the tokenizer stored with the model; without one, all embedding rows."""
    rows: int = model.config.vocab_size
    if not model.name_or_path:
        return rows
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return rows
    # With no vocabulary file, transformers makes up a tokenizer of special tokens alone.
    return min(rows, len(tokenizer)) if len(tokenizer) > len(tokenizer.all_special_ids) else rows


def _source(name: str, revision: str | None) -> dict[str, Any]:
    """Arguments of from_pretrained, which with no connection retries each file for 23 seconds."""
    hub_is_down = False
    if not Path(name).exists():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise FileNotFoundError(f"there is no folder {Path(name).absolute()}")
        try:
            with suppress(OSError):  # a refusal, which transformers explains better
                get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
        except httpx.TransportError:
            hub_is_down = True
    return {"revision": revision, "local_files_only": hub_is_down, "trust_remote_code": False}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()  # its bars would break up a stage's own
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        place = "this folder" if Path(name).is_dir() else "a local folder or the hub"
        raise UserError(
            f"Cannot load the model {name!r} from {place} ({cause.rstrip('.')}): "
            "set `model` to a hub name that you can reach or to a checkpoint's folder."
        ) from error
