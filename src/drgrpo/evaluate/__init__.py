"""Accuracy on the test split, and its uncertainty."""
