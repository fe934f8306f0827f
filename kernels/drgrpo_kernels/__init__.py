"""CuTe DSL kernels for decoding, each with a PyTorch reference and a custom op."""
