"""Problems: read, check, split, generate."""

from drgrpo.data.files import read_problems
from drgrpo.data.problem import Problem

__all__ = ["Problem", "read_problems"]
