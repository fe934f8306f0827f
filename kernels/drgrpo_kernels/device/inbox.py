"""Shared memory that is filled from outside its block, with a barrier that counts the bytes in.

Hopper only. A cluster barrier could order such writes too, but it fences all of the GPU's memory.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import ptx


def create(smem: SmemAllocator, thread: Int32) -> Int32:
    """Every other use must come after a barrier with thread 0."""
    inbox = Int32(smem.allocate(8, 8).toint())
    _on_thread_zero("mbarrier.init.shared.b64 [$0], 1;", inbox, thread)
    ptx.asm("fence.mbarrier_init.release.cluster;", [], [], ordered=True)
    return inbox


def expect(inbox: Int32, size: int, thread: Int32) -> None:
    """Says how many bytes `wait` waits for. Some may have arrived already."""
    _on_thread_zero(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", inbox, thread)


def send(inbox: Int32, block: Int32, target: Int32, values: Sequence[Any]) -> None:
    """Writes registers to `target` in the shared memory of a block of this cluster."""
    remote = [
        ptx.asm("mapa.shared::cluster.u32 $0, $1, $2;", [Int32], [local, block])[0]
        for local in (target, inbox)
    ]
    suffix, registers = ptx.vector(2, len(values))
    text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{suffix} [$0], {registers}, [$1];"
    ptx.asm(text, [], [*remote, *values], ordered=True)


def fetch(inbox: Int32, target: Int32, source: Int64, size: int) -> None:
    """Has the copy engine bring `size` bytes from global memory."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx.asm(f"{text} [$0], [$1], {size}, [$2];", [], [target, source, inbox], ordered=True)


def wait(inbox: Int32) -> None:
    text = "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared.b64 p, [$0], 0; @!p bra RETRY; }"
    ptx.asm(text, [], [inbox], ordered=True)


def _on_thread_zero(instruction: str, inbox: Int32, thread: Int32) -> None:
    text = f"{{ .reg .pred p; setp.eq.b32 p, $1, 0; @p {instruction} }}"
    ptx.asm(text, [], [inbox, thread], ordered=True)
