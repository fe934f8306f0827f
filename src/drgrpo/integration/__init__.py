"""Our kernel inside transformers' `generate`, a guard for compiled calls, and our engine in TRL."""

from drgrpo.integration.generate import restore_attention, use_fused_attention
from drgrpo.integration.guard import CompilationError, check_compiled
from drgrpo.integration.trl import EngineRollout

__all__ = [
    "CompilationError",
    "EngineRollout",
    "check_compiled",
    "restore_attention",
    "use_fused_attention",
]
