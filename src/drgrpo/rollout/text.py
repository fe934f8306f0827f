"""What a rollout's rows say."""

from typing import Any

from drgrpo.rollout.engine import Rollout


def token_lists(rollout: Rollout, with_eos: bool = True) -> list[list[int]]:
    at_eos = rollout.finished & ~rollout.stopped
    lengths = rollout.lengths if with_eos else rollout.lengths - at_eos.long()
    rows = zip(rollout.tokens.cpu().numpy(), lengths.tolist(), strict=True)
    return [row[:length].tolist() for row, length in rows]


def completion_texts(rollout: Rollout, tokenizer: Any) -> list[str]:
    """Each row without its EOS and padding tokens. Special tokens such as <answer> stay."""
    return texts_of(token_lists(rollout, with_eos=False), tokenizer)


def texts_of(rows: list[list[int]], tokenizer: Any) -> list[str]:
    silent = {tokenizer.eos_token_id, tokenizer.pad_token_id}
    rows = [row if silent.isdisjoint(row) else [t for t in row if t not in silent] for row in rows]
    if tokenizer.is_fast and not tokenizer.clean_up_tokenization_spaces:
        # The same texts on every core. batch_decode takes one row at a time, while the GPU idles.
        return tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=False)
    return tokenizer.batch_decode(rows, skip_special_tokens=False)
