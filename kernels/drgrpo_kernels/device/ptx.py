"""The instructions that the kernels are written in. A word is a Uint32 holding two bf16 values.

These run while a kernel is traced, so their Python loops unroll.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.runtime import make_fake_compact_tensor

Words = Sequence[Uint32]
LOG2_E = 1.4426950408889634
# Launches that overlap must agree on the split between L1 and shared memory, or an SM drains first.
CARVEOUT = 100
LEAN_CARVEOUT = 25  # leaves most of L1 to the loads in flight
_REGISTERS = {Uint32: "r", Int32: "r", Int64: "l", Float32: "f"}


def argument(dtype: type, *shape: Any, align: int = 16) -> Any:
    """Stands for a row-major tensor at compile time."""
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=align)


def address(tensor: cute.Tensor, *coordinate: Any) -> Int64:
    """In bytes. Missing trailing coordinates are 0."""
    offset = sum(Int64(i) * step for i, step in zip(coordinate, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def asm(text: str, outputs: list[type], inputs: Sequence[Any], ordered: bool = False) -> list[Any]:
    """`ordered` keeps the instruction in its place among barriers and other memory accesses."""
    constraints = ["=&" + _REGISTERS[kind] for kind in outputs]
    constraints += [_REGISTERS[type(value)] for value in inputs] + ["~{memory}"] * ordered
    fields = ", ".join(str(kind.mlir_type) for kind in outputs)  # type: ignore[attr-defined]
    whole = f"!llvm.struct<({fields})>" if len(outputs) > 1 else fields
    result = llvm.inline_asm(
        ir.Type.parse(whole) if outputs else None,
        [value.ir_value() for value in inputs],
        text,
        ",".join(constraints),
        has_side_effects=ordered,
    )
    if len(outputs) < 2:
        return [kind(result) for kind in outputs]
    return [
        kind(llvm.extractvalue(kind.mlir_type, result, [index]))  # type: ignore[attr-defined]
        for index, kind in enumerate(outputs)
    ]


def vector(first: int, count: int) -> tuple[str, str]:
    registers = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}.b32", f"{{{registers}}}") if count > 1 else (".b32", registers)


def load(
    source: Int64, count: int = 4, when: Any = True, kind: type = Uint32, hints: str = ""
) -> list[Any]:
    """`count` registers from global memory, or zeros unless `when`."""
    suffix, registers = vector(0, count)
    text = f"ld.global{hints}{suffix} {registers}, [${count}];"
    if when is True:
        return asm(text, [kind] * count, [source], ordered=True)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    text = f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros}@p {text} }}"
    return asm(text, [kind] * count, [source, Int32(when)], ordered=True)


def store(target: Int64, words: Words, when: Any) -> None:
    suffix, registers = vector(2, len(words))
    text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global{suffix} [$0], {registers}; }}"
    asm(text, [], [target, Int32(when), *words], ordered=True)


def load_shared(source: Int32, kind: type = Uint32) -> list[Any]:
    return asm("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", [kind] * 4, [source], ordered=True)


def store_shared(target: Int32, values: Sequence[Any]) -> None:
    suffix, registers = vector(1, len(values))
    asm(f"st.shared{suffix} [$0], {registers};", [], [target, *values], ordered=True)


def load_matrices(row: Int32) -> list[Uint32]:
    """Four 8 × 8 matrices, whose rows the 32 lanes point to. A lane gets pair t of rows g."""
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return asm(text, [Uint32] * 4, [row], ordered=True)


def store_matrices(row: Int32, words: Words) -> None:
    """The reverse, for two matrices. Hopper only."""
    asm("stmatrix.sync.aligned.m8n8.x2.shared.b16 [$0], {$1, $2};", [], [row, *words], ordered=True)


def trap(when: Any) -> None:
    asm("{ .reg .pred p; setp.ne.b32 p, $0, 0; @p trap; }", [], [Int32(when)], ordered=True)


def release_next_launch(hopper: bool) -> None:
    """Lets the next launch start early. It still waits for ours before it reads what we write."""
    if hopper:
        asm("griddepcontrol.launch_dependents;", [], [], ordered=True)


def await_previous_launch(hopper: bool) -> None:
    """Must come before any write, and before any read of what an earlier launch writes."""
    if hopper:
        asm("griddepcontrol.wait;", [], [], ordered=True)


def mma(a: Words, b: Words, c: Sequence[Float32]) -> list[Float32]:
    """c[16, 8] + a[16, 16] · b[16, 8] on tensor cores.

    With g = lane / 4 and t = lane % 4, a lane holds of a the column pairs 2t and 2t + 8 of rows g
    and g + 8 (rows varying first); of b the row pairs 2t and 2t + 8 of column g; and of c the
    column pair 2t of rows g and g + 8.
    """
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return asm(text, [Float32] * 4, [*a, *b, *c], ordered=True)


def unpack(words: Words) -> list[Float32]:
    halves = ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")
    return [asm(half, [Float32], [word])[0] for word in words for half in halves]


def pack(values: Sequence[Float32]) -> list[Uint32]:
    pairs = zip(values[::2], values[1::2], strict=True)
    return [asm("cvt.rn.bf16x2.f32 $0, $2, $1;", [Uint32], pair)[0] for pair in pairs]


def multiply_pairs(a: Uint32, b: Uint32) -> Uint32:
    return asm("fma.rn.bf16x2 $0, $1, $2, $3;", [Uint32], [a, b, Uint32(0)])[0]


def transpose(word: Uint32) -> Uint32:
    """Of the 8 × 8 matrix in which a lane holds pair t of row g."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [Uint32], [word], ordered=True)[0]


def transpose_pairs(a: Uint32, b: Uint32) -> list[Uint32]:
    """(a0, a1), (b0, b1) → (a0, b0), (a1, b1)."""
    return [asm(f"prmt.b32 $0, $1, $2, {way};", [Uint32], [a, b])[0] for way in (0x5410, 0x7632)]


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = type(if_true)
    return kind(llvm.select(condition.ir_value(), if_true.ir_value(), kind(if_false).ir_value()))


def exp2(x: Float32) -> Float32:
    return asm("ex2.approx.ftz.f32 $0, $1;", [Float32], [x])[0]


def reciprocal(x: Float32) -> Float32:
    return asm("rcp.approx.ftz.f32 $0, $1;", [Float32], [x])[0]


def maximum(a: Float32, b: Float32) -> Float32:
    return asm("max.f32 $0, $1, $2;", [Float32], [a, b])[0]


def swiglu(gate: Float32, up: Float32) -> Float32:
    """sigmoid(x) = (1 + tanh(x / 2)) / 2, which takes one special function instead of two."""
    half = gate * 0.5
    return (half * asm("tanh.approx.f32 $0, $1;", [Float32], [half])[0] + half) * up


def across_lanes(combine: Callable[[Any, Any], Any], value: Any, lanes: int = 32) -> Any:
    """Reduces over each run of `lanes` neighbours, and gives all of them the result."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value
