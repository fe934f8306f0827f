"""Recomputes a run from its records, and exports it."""
