"""The attention kernel inside transformers' own `generate`, and a guard for compiled calls."""

from drgrpo.integration.generate import restore_attention, use_fused_attention
from drgrpo.integration.guard import CompilationError, check_compiled

__all__ = ["CompilationError", "check_compiled", "restore_attention", "use_fused_attention"]
