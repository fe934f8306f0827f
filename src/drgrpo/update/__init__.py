"""One rollout's worth of learning: the weights, the passes through them, and the optimiser."""
