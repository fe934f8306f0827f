"""Loads checkpoints by hub name or path, and says plainly why when it cannot."""

from difflib import get_close_matches
from typing import Any

import torch
import transformers

from drgrpo.errors import UserError
from drgrpo.model.adapter import ADAPTER_CONFIG, merge_adapter, read_base
from drgrpo.model.files import CONFIG, GENERATION_CONFIG, WEIGHTS, ModelFiles
from drgrpo.model.shape import FIELDS, Shape
from drgrpo.model.tokenizer import check_round_trip, has_tokenizer, read_tokenizer

WEIGHT_FILES = (
    WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def load_architecture(name: str, revision: str | None = None) -> Any:
    """The transformers config of a supported model. No weights are fetched."""
    base, _ = _locate(name, revision)
    return _read_config(base)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    base, adapter = _locate(name, revision)
    _read_config(base)
    files = adapter if adapter and has_tokenizer(adapter) else base
    tokenizer = read_tokenizer(files)
    check_round_trip(tokenizer, files)
    return tokenizer


def load_model(
    name: str,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Any:
    base, adapter = _locate(name, revision)
    model = _read_weights(base, _read_config(base), dtype)
    if adapter:
        merge_adapter(model, adapter)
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
        return min(rows, len(read_tokenizer(ModelFiles(model.name_or_path, offline=True))))
    except UserError:
        return rows


def _locate(name: str, revision: str | None) -> tuple[ModelFiles, ModelFiles | None]:
    """The files of the whole model, and those of the adapter that goes on it, if `name` is one."""
    files = ModelFiles(name, revision)
    if not files.has(ADAPTER_CONFIG):
        return files, None
    if _has_weights(files):  # transformers adds the adapter if PEFT is installed, and otherwise not
        raise files.error(
            "it has both whole weights and an adapter, which may be merged into them already",
            "set `model` to a folder with only one of the two",
        )
    return ModelFiles(*read_base(files), role=f", which {name}/{ADAPTER_CONFIG} names"), files


def _has_weights(files: ModelFiles) -> bool:
    return any(files.has(file) for file in WEIGHT_FILES)


def _read_config(files: ModelFiles) -> Any:
    written = files.json(CONFIG)
    config = files.load(transformers.AutoConfig, CONFIG)
    Shape.of(config)
    # transformers gives an absent field its default, such as a RoPE base of 10,000.
    unknown = [key for key in written if key not in FIELDS]
    for field in FIELDS:
        if field not in written and (typos := get_close_matches(field, unknown, cutoff=0.88)):
            raise files.error(f"{CONFIG} has {typos[0]!r} but no {field!r}", "mend that file")
    return config


def _read_weights(files: ModelFiles, config: Any, dtype: torch.dtype) -> Any:
    if not _has_weights(files):
        raise files.missing(f"weights ({WEIGHTS})")
    # Not the Auto class, which with PEFT installed asks the hub even when told not to.
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = files.load(kind, "its weights", config=config, dtype=dtype, **options)
    # transformers would fill in random numbers, or leave layers out, and carry on.
    faults = [
        *(
            f"{key} is {list(found)}, where {CONFIG} gives {list(wanted)}"
            for key, found, wanted in report["mismatched_keys"]
        ),
        *(f"it has no weights for {key}" for key in report["missing_keys"]),
        *(
            f"{CONFIG} has no place for {key}"
            for key in report["unexpected_keys"]
            if key.startswith("model.")  # not another head, such as PPO's value head
        ),
    ]
    if faults:
        raise files.error(min(faults), f"set `model` to a whole checkpoint, with its own {CONFIG}")
    _check_stops(files)
    return model


def _check_stops(files: ModelFiles) -> None:
    """transformers skips a generation config that it cannot read, and so loses its EOS ids."""
    for file in filter(files.has, (CONFIG, GENERATION_CONFIG)):
        ids = files.json(file).get("eos_token_id") or []
        if not all(isinstance(id_, int) for id_ in (ids if isinstance(ids, list) else [ids])):
            raise files.error(f"eos_token_id is {ids!r} in {file}", "write its ids as integers")
