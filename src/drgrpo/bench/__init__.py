"""Timing: the ladder of rollouts, training steps, peers, and the floors beside them."""
