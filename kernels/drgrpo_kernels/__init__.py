"""CuTe DSL kernels for decoding, each with a PyTorch reference and a custom op.

In an op's folder, __init__.py holds its contract and reference, *_kernel.py its source, and
cases.py its test inputs. All take bf16 and add in fp32. They are internal: from outside, use
drgrpo.rollout.Engine or drgrpo.integration.

Traps:

- On Hopper launches overlap, so a kernel must pass `await_previous_launch` before it writes or
  reads an earlier launch's output. Only weights, `rows` and earlier steps' cache come before it.
- A cluster barrier with release semantics fences all of the GPU's memory. Use device/inbox.py.
- At Qwen2.5-0.5B's shape, gate_up and down share a multiprocessor with under 1 KB to spare. If they
  stop fitting, down takes almost twice as long.
- Clusters of four cannot use every multiprocessor: 112 such blocks fit one wave, and 128 do not.
- Time a product inside a whole layer. A block that leaves room for the next launch's can beat a
  faster one.
- These gain nothing on an H200: prefetching keys into L2, cache hints on attention's loads, and
  loading its next keys before the values are used. Prefetching a later launch's weights into L2
  slows the older cards' kernels there by up to a tenth. TMA multicast gains under 1% of a step.
- ptxas delays `ld.global.nc` until its use, so streamed weights use plain loads.
- Do not add kernels/__init__.py: transformers would take it for the `kernels` package.
"""
