"""Runs one stage: its settings, its log and its record."""
