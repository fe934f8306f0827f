"""The ops of a training pass that lie between cuBLAS's products, forward and backward.

reference.py holds each op's contract and its PyTorch form, and fused.py the same names on Triton
kernels. No kernel adds atomically, so a pass gives the same bits every time.
"""
