"""The training loop, the update and their checkpoints."""
