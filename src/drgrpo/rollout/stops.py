"""Strings that end a row, with the token that completes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drgrpo.errors import UserError

PART_OF_A_CHARACTER = "\ufffd"


class StopStrings:
    """Make it once: it spells the whole vocabulary, so that few tokens need a closer look later."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        if isinstance(strings, str) or not all(isinstance(s, str) and s for s in strings):
            raise UserError(f"Stop strings must be a list of non-empty texts, not {strings!r}.")
        self._strings, self._tokenizer = tuple(strings), tokenizer.backend_tokenizer
        self._window = 1 + max((len(string.encode()) for string in strings), default=0)
        ends = tuple(string[start:] for string in strings for start in range(len(string)))
        if not all(map(str.isascii, strings)):
            ends += (PART_OF_A_CHARACTER,)
        # After a letter, as some tokenizers drop the space that opens a text.
        letter = tokenizer.encode("a", add_special_tokens=False)
        pairs = [[*letter, token] for token in range(len(tokenizer))]
        lead = len(self._tokenizer.decode(letter))
        texts = (text[lead:] for text in self._tokenizer.decode_batch(pairs, False))
        self._may_end = np.array([text.startswith(ends) or self._holds(text) for text in texts])

    def may_end(self, tokens: np.ndarray) -> np.ndarray:
        return self._may_end.take(tokens, mode="clip")

    def end(self, tokens: np.ndarray) -> bool:
        """Whether the last of these tokens completes a stop, given that no earlier one did."""
        return self._holds(self._tokenizer.decode(tokens[-self._window :].tolist(), False))

    def _holds(self, text: str) -> bool:
        return any(string in text for string in self._strings)
