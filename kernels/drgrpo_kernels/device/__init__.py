"""What the kernels of several ops share."""

ENTRY_POINT = "launch"  # the one function of every library
