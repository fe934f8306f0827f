import json

import pytest
from transformers import AutoConfig, LlamaTokenizer

from drgrpo.model.loading import load_tokenizer

TEXT = "Ann has  12 apples,\n\tand 1 pêche."


@pytest.mark.parametrize("left", [[], ["tokenizer_config.json", "chat_template.jinja"]])
def test_a_folder_with_no_vocabulary_is_refused(folder, refusal, left):
    for file in {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} - set(left):
        (folder / file).unlink()
    assert "has no tokenizer" in refusal(load_tokenizer, folder)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "Mine"])
def test_tokens_follow_the_file_whatever_its_label(byte_level_tokenizer, tmp_path, family, label):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    written = byte_level_tokenizer(tmp_path, label)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode(TEXT) == written.encode(TEXT).ids
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert (len(tokenizer), tokenizer.eos_token_id) == (written.get_vocab_size(), 2)


def test_a_bos_that_only_the_config_asks_for_is_added(byte_level_tokenizer, folder):
    written = byte_level_tokenizer(folder, add_bos_token=True)
    assert load_tokenizer(str(folder)).encode(TEXT) == [1, *written.encode(TEXT).ids]


def test_one_that_was_saved_after_a_wrong_load_is_refused(byte_level_tokenizer, folder, refusal):
    vocabulary = byte_level_tokenizer(folder).get_vocab()
    LlamaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    assert "into 'Tomhas12apples.So" in refusal(load_tokenizer, folder)


def test_a_sentencepiece_vocabulary_passes(folder):
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    LlamaTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_the_older_pair_of_vocabulary_files_is_read(folder):
    expected = load_tokenizer(str(folder)).encode(TEXT)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    assert load_tokenizer(str(folder)).encode(TEXT) == expected


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_names_the_tokenizer(folder, refusal, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:100])
    assert "its tokenizer cannot be read" in refusal(load_tokenizer, folder)
