"""Reads a model's tokenizer as its files define it, and refuses one that loses text."""

from typing import Any

import transformers

from drgrpo.model.files import ModelFiles

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
VOCABULARIES = (TOKENIZER, "vocab.json", "tokenizer.model")
SAMPLE = "Tom has 12 apples.\nSo x = (3 + 4) / 5"
REMEDY = "copy in the tokenizer files of the model that it came from, or set `model` to another"


def has_tokenizer(files: ModelFiles) -> bool:
    return any(files.has(file) for file in VOCABULARIES)


def read_tokenizer(files: ModelFiles) -> Any:
    # With no vocabulary file, transformers makes up a tokenizer of special tokens alone.
    if not has_tokenizer(files):
        raise files.missing(f"tokenizer ({', '.join(VOCABULARIES)})", REMEDY)
    # AutoTokenizer takes only the vocabulary from tokenizer.json, and the rules from the class that
    # is named. So it loses all of DeepSeek's whitespace, and SmolLM2's splitting of digits.
    kind = "TokenizersBackend" if files.has(TOKENIZER) else "AutoTokenizer"
    if kind == "AutoTokenizer" and files.has("vocab.json"):
        files.path("merges.txt")  # its other half
    tokenizer = files.load(getattr(transformers, kind), "its tokenizer")
    # transformers 5 ignores this setting, which may be the only place that asks for BOS.
    wants_bos = files.has(TOKENIZER_CONFIG) and files.json(TOKENIZER_CONFIG).get("add_bos_token")
    if wants_bos and tokenizer.bos_token and tokenizer.bos_token_id not in tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return tokenizer


def check_round_trip(tokenizer: Any, files: ModelFiles) -> None:
    with files.reading("its tokenizer"):
        ids = tokenizer.encode(SAMPLE, add_special_tokens=False)
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if text.lstrip(" ") != SAMPLE:  # some put a space before the first word
        raise files.error(f"its tokenizer turns {SAMPLE!r} into {text[:80]!r}", REMEDY)
