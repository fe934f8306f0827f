"""Seeds the global generators around a user's function."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: str) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


@contextmanager
def seeded(seed: str) -> Iterator[None]:
    """Its random numbers depend on the step alone, so a resumed run draws the same ones."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_all(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
