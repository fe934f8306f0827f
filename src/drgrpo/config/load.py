"""From a preset, files and KEY=VALUE pairs to a checked Config."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from drgrpo.config.data import GENERATED
from drgrpo.config.files import read_yaml, refuse_endless
from drgrpo.config.schema import Config
from drgrpo.config.section import Section
from drgrpo.config.update import LORA_RATE_FACTOR
from drgrpo.errors import UserError
from drgrpo.gpu import gpu_name

PRESETS = Path(__file__).with_name("presets")
# What is left of \boxed, \frac or \rm, and of \text and \times, whose tab is otherwise fine.
ESCAPED = re.compile(r"[\0-\b\v\f\x0e-\x1f\x7f]|\r(?!\n)|\t(?=ext|imes|heta|frac)")
TRAINING_CAP, EVALUATION_CAP = "rollout.max_new_tokens", "evaluation.max_new_tokens"
GROUPS = {name for name, value in Config() if isinstance(value, Section)}


def flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every setting under its dotted name."""
    for name, value in settings.items():
        if name in GROUPS and isinstance(value, Mapping):
            yield from ((f"{name}.{field}", item) for field, item in value.items())
        else:
            yield name, value


def _is_text(name: str) -> bool:
    group, _, field = name.rpartition(".")
    section = type(getattr(Config(), group)) if group else Config
    return section.model_fields[field].annotation in (str, str | None)


DEFAULTS = dict(flatten(Config().model_dump(mode="json")))
TEXTS = {name for name in DEFAULTS if _is_text(name)}


def load_config(overrides: Mapping[str, Any]) -> Config:
    """The preset, then `overrides`, whose keys may be nested or dotted (`update.kl`)."""
    return build_config(as_given(overrides))


def as_given(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name. What a run has stored is spared this check, so that it still opens."""
    given = dict(flatten(merge({}, overrides)))
    for name, text in given.items():
        said = " ".join(map(str, text)) if isinstance(text, list | tuple) else str(text)
        if name.startswith(("prompt.", "rollout.stop")) and (found := ESCAPED.search(said)):
            raise UserError(
                f"{name} holds the control character {found[0]!r}, as a backslash gives in double "
                "quotes: use single quotes in YAML, or a raw string in Python"
            )
    return given


def build_config(given: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(merge({}, usual_with(given) | dict(given)))
    except ValidationError as error:
        raise UserError("; ".join(map(_describe, error.errors()))) from None


def usual_with(given: Mapping[str, Any]) -> dict[str, Any]:
    """What each setting is if it is not given, which may follow from those that are."""
    gpu = given["gpu"] if "gpu" in given else gpu_name()
    preset = given.get("preset", "gpu" if gpu else "cpu")
    presets = sorted(path.stem for path in PRESETS.glob("*.yaml"))
    if preset not in presets:
        raise UserError(f"preset={preset}: choose one of {', '.join(presets)}")
    tuned = dict(flatten(read_settings(PRESETS / f"{preset}.yaml")))
    if preset == "cpu" and given.get("data", GENERATED) == GENERATED:
        tuned |= flatten(read_settings(PRESETS / "data" / f"{GENERATED}.yaml"))
    usual: dict[str, Any] = DEFAULTS | tuned | {"preset": preset, "run": preset, "gpu": gpu}
    if preset == "gpu":
        files = sorted(PRESETS.glob("models/*.yaml"), key=lambda file: file.stem)
        models = {file.stem: read_yaml(file)[0] for file in files}
        usual |= suited_to(str(given.get("model", usual["model"])), models)
    if TRAINING_CAP in given or EVALUATION_CAP not in tuned:
        usual[EVALUATION_CAP] = given.get(TRAINING_CAP, usual[TRAINING_CAP])
    if given.get("update.lora_rank"):
        rate = LORA_RATE_FACTOR * usual["update.learning_rate"]
        usual["update.learning_rate"] = float(f"{rate:g}")
    return usual


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes` laid over it, group by group."""
    merged = dict(base)
    for key, value in changes.items():
        name, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        if isinstance(value, Mapping) and name in GROUPS:
            below = merged.get(name)
            merged[name] = {
                **(below if isinstance(below, Mapping) else {}),
                **{field: _none_if_null(item) for field, item in value.items()},
            }
        else:
            merged[name] = _none_if_null(value)
    return merged


def read_settings(path: Path) -> dict[str, Any]:
    settings, as_typed = read_yaml(path)
    texts = {name: text for name, text in as_typed.items() if name in TEXTS}
    return merge(merge({}, settings), texts)


def beyond_preset(config: Config) -> dict[str, Any]:
    """The overrides that give this config, whatever its run remembers."""
    ours = dict(flatten(config.model_dump(mode="json")))
    given = {"preset": config.preset, "run": config.run}
    while other := {k: ours[k] for k, v in (usual_with(given) | given).items() if v != ours[k]}:
        given |= other
    return given


def from_arguments(pairs: Sequence[str], files: Sequence[Path] = ()) -> dict[str, Any]:
    """The overrides on a command line: the files in order, then the KEY=VALUE pairs."""
    overrides: dict[str, Any] = {}
    for path in files:
        overrides = merge(overrides, read_settings(path))
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise UserError(f"{pair!r} is not a setting: write KEY=VALUE, such as steps=10")
        overrides = merge(overrides, {key: _parse(key, text)})
    return overrides


def to_arguments(overrides: Mapping[str, Any]) -> list[str]:
    """The KEY=VALUE pairs that `from_arguments` reads back."""
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in merge({}, overrides).items()
    ]


def suited_to(model: str, models: Mapping[str, Any]) -> dict[str, Any]:
    """How the `gpu` preset differs for a model that we have tuned it on."""
    architecture = {}
    with suppress(OSError, TypeError, ValueError):  # loading the model explains these
        architecture = dict(json.loads((Path(model).expanduser() / "config.json").read_bytes()))
    settings: dict[str, Any] = {}
    for name, entry in models.items():
        if entry["recognise"].items() <= architecture.items() or name in model.lower():
            settings |= flatten(entry["settings"])
    return settings


def _none_if_null(value: Any) -> Any:
    """Snakemake hands nested --config values over as strings."""
    return None if value == "null" else value


def _parse(key: str, text: str) -> Any:
    """Text stays text for pydantic to convert, unless the setting holds several values."""
    if key not in GROUPS and not isinstance(DEFAULTS.get(key), list | dict):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(yaml.YAMLError, RecursionError):
        refuse_endless(yaml.compose(text, yaml.BaseLoader), key)
        return yaml.load(text, yaml.BaseLoader)
    return text


def _describe(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"unknown setting {key}{_suggestion(key)}"
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        reason = "this is a group of settings, so give it keys and values"
    if error["type"] == "value_error" and isinstance(error["input"], Mapping):
        return f"{key}: {reason}" if key else reason
    return f"{key}={error['input']!r}: {reason[0].lower()}{reason[1:]}"


def _suggestion(key: str) -> str:
    """Also finds a right name in the wrong group, such as `learning_rate` at the top."""
    known = [*Config.model_fields, *DEFAULTS]
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(known)}
    moved = difflib.get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0.75)
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.85 if moved else 0.7)
    guesses = close or [by_last_part[name] for name in moved]
    return f" (did you mean {guesses[0]}?)" if guesses else " (`drgrpo config` lists them all)"
