"""Every setting, with its default and its check. Imports no torch, so the Snakefile stays quick."""

from drgrpo.config.schema import Config

__all__ = ["Config"]
