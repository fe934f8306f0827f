import json
import logging
import shutil
from logging.handlers import BufferingHandler

import pytest

from drgrpo.errors import UserError


@pytest.fixture
def folder(tiny_model_folder, tmp_path):
    return shutil.copytree(tiny_model_folder, tmp_path / "model")


@pytest.fixture
def edit():
    """Changes the keys of a JSON file. `...` deletes one."""

    def change(path, **changes):
        merged = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({k: v for k, v in merged.items() if v is not ...}))

    return change


@pytest.fixture
def refusal(monkeypatch):
    """The message with which a loader refuses a model: one line, and all that is said."""
    said = BufferingHandler(100)
    for library in ("transformers", "huggingface_hub"):
        monkeypatch.setattr(logging.getLogger(library), "handlers", [said])

    def message(load, name, *arguments):
        said.flush()
        with pytest.raises(UserError) as caught:
            load(str(name), *arguments)
        assert "\n" not in str(caught.value)
        assert [record.getMessage() for record in said.buffer] == []
        return str(caught.value)

    return message


@pytest.fixture
def byte_level_tokenizer():
    """Writes DeepSeek's kind: byte-level, with digits split, but labelled as another class."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    def write(folder, label="LlamaTokenizerFast", **settings):
        pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ1", "Ġa"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "1"), ("Ġ", "a")]))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(pieces[:3])
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": label, "bos_token": "<s>", "eos_token": "</s>", **settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return tokenizer

    return write
