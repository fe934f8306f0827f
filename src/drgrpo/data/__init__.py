"""Problems: read, check, split, generate."""

from drgrpo.data.problem import Problem

__all__ = ["Problem"]
