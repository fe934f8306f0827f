"""The rollout engine."""

from drgrpo.rollout.engine import Engine, Rollout

__all__ = ["Engine", "Rollout"]
