"""Dr. GRPO for small language models on one GPU."""

from drgrpo.api import Trained, fit
from drgrpo.errors import UserError

__all__ = ["Trained", "UserError", "fit"]
