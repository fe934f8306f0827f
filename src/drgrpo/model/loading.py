"""Loads checkpoints by hub name or path, and says plainly why when it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from drgrpo.errors import UserError
from drgrpo.model.adapter import ADAPTER_CONFIG, REMEDY, merge_adapter, read_base
from drgrpo.model.files import CONFIG, GENERATION_CONFIG, WEIGHTS, ModelFiles
from drgrpo.model.shape import FIELDS, Shape
from drgrpo.model.tokenizer import TOKENIZER_CONFIG, check_round_trip, has_tokenizer, read_tokenizer

WEIGHT_FILES = (
    WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CHAT_TEMPLATE = "chat_template.jinja"


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def load_architecture(name: str, revision: str | None = None) -> Any:
    """The transformers config of a supported model. No weights are fetched."""
    with _located(name, revision) as (base, _):
        return _read_config(base)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with _located(name, revision) as (base, adapter):
        rows = _read_config(base).vocab_size
    files = adapter if adapter and has_tokenizer(adapter) else base
    tokenizer = read_tokenizer(files)
    if adapter and files is base:
        _take_chat_settings(tokenizer, adapter)
    check_round_trip(tokenizer, files)
    if len(tokenizer) > rows:
        resize = f"save the model again after `model.resize_token_embeddings({len(tokenizer)})`"
        raise files.error(
            f"its tokenizer has {len(tokenizer)} tokens, and its embeddings only {rows} rows",
            REMEDY if files is adapter else f"copy in its own tokenizer, or {resize}",
        )
    return tokenizer


def load_model(
    name: str,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    merge: bool = True,
) -> Any:
    """For an adapter, without `merge`, the weights are its base's."""
    with _located(name, revision) as (base, adapter):
        model = _read_weights(base, _read_config(base), dtype)
    if adapter and (stops := _listed_stops(adapter)):
        model.generation_config.eos_token_id = sorted({*eos_ids(model), *stops})
    if adapter and merge:
        merge_adapter(model, adapter)
    return model.to(device or default_device()).eval()


def eos_ids(model: Any, tokenizer: Any = None) -> tuple[int, ...]:
    """Every token that ends a completion: those that a config lists, and the chat template's."""
    found = set(_end_of_turn(tokenizer) if getattr(tokenizer, "chat_template", None) else ())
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


def _end_of_turn(tokenizer: Any) -> list[int]:
    """The added token, if it is one, that the template puts after the assistant's words."""
    turns = (("user", "First."), ("assistant", "Reply."), ("user", "Second."))
    chat = [{"role": role, "content": words} for role, words in turns]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition("Reply.")[2]
    except TemplateError:  # it takes no such chat
        return []
    added = tokenizer.get_added_vocab()
    tokens = [token for token in added if after.lstrip().startswith(token)]
    return [added[max(tokens, key=len)]] if tokens else []


@contextmanager
def _located(name: str, revision: str | None) -> Iterator[tuple[ModelFiles, ModelFiles | None]]:
    """The files of the whole model, and those of the adapter that goes on it, if `name` is one."""
    files = ModelFiles(name, revision)
    if not files.has(ADAPTER_CONFIG):
        if inner := min(files.folder.glob(f"[!.]*/{ADAPTER_CONFIG}"), default=None):
            raise files.error(
                f"it has an adapter in {inner.parent.name}/, which would be left out",
                "set `model` to that subfolder, or to a copy of the model without it",
            )
        yield files, None
        return
    if _has_weights(files):  # transformers adds the adapter if PEFT is installed, and otherwise not
        raise files.error(
            "it has both whole weights and an adapter, which may be merged into them already",
            "set `model` to a folder with only one of the two",
        )
    base = read_base(files)
    try:
        yield ModelFiles(*base, role=f", which {name}/{ADAPTER_CONFIG} names"), files
    except UserError as error:  # to set `model` to a better base would drop the adapter
        setting = f"set base_model_name_or_path in the adapter's {ADAPTER_CONFIG}"
        raise UserError(str(error).replace("set `model`", setting)) from error


def _take_chat_settings(tokenizer: Any, adapter: ModelFiles) -> None:
    """An adapter may bring a template and an EOS with no vocabulary."""
    settings = adapter.json(TOKENIZER_CONFIG) if adapter.has(TOKENIZER_CONFIG) else {}
    with adapter.reading("its chat settings"):
        if adapter.has(CHAT_TEMPLATE):
            settings["chat_template"] = adapter.path(CHAT_TEMPLATE).read_text(encoding="utf-8")
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
        if eos := settings.get("eos_token"):
            tokenizer.eos_token = eos if isinstance(eos, str) else eos["content"]


def _has_weights(files: ModelFiles) -> bool:
    return any(files.has(file) for file in WEIGHT_FILES)


def _read_config(files: ModelFiles) -> Any:
    written = files.json(CONFIG)
    if written.get("quantization_config"):
        raise files.error("it is quantised", "set `model` to the model that it was quantised from")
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
    _listed_stops(files)
    return model


def _listed_stops(files: ModelFiles) -> list[int]:
    """transformers skips a generation config that it cannot read, and so loses its EOS ids."""
    stops: list[int] = []
    for file in filter(files.has, (CONFIG, GENERATION_CONFIG)):
        ids = files.json(file).get("eos_token_id")
        stops += ids if isinstance(ids, list) else [] if ids is None else [ids]
        if not all(isinstance(id_, int) for id_ in stops):
            raise files.error(f"eos_token_id is {ids!r} in {file}", "write its ids as integers")
    return stops
