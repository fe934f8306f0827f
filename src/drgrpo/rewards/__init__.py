"""The built-in reward, its checkers, and users' functions."""
