"""What a rollout's rows say."""

from typing import Any

from drgrpo.rollout.engine import Rollout


def token_lists(rollout: Rollout, with_eos: bool = True) -> list[list[int]]:
    lengths = rollout.lengths if with_eos else rollout.lengths - rollout.finished.long()
    rows = zip(rollout.tokens.cpu().numpy(), lengths.tolist(), strict=True)
    return [row[:length].tolist() for row, length in rows]


def completion_texts(rollout: Rollout, tokenizer: Any) -> list[str]:
    """Each row without its special tokens, and without its EOS, which need not be one."""
    rows = token_lists(rollout, with_eos=False)
    if tokenizer.is_fast and not tokenizer.clean_up_tokenization_spaces:
        # The same texts on every core. batch_decode takes one row at a time, while the GPU idles.
        return tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=True)
    return tokenizer.batch_decode(rows, skip_special_tokens=True)
