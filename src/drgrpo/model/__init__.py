"""A transformers checkpoint, and our own forward pass over its weights."""
