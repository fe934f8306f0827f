"""The training loop, its order, metrics, checkpoints and stopping."""
