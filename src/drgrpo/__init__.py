"""Dr. GRPO for small language models on one GPU."""

from drgrpo.api import Trained, fit
from drgrpo.errors import EndEpisode, UserError
from drgrpo.scoring.api import score

__all__ = ["EndEpisode", "Trained", "UserError", "fit", "score"]
