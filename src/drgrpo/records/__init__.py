"""What a stage leaves, and its provenance."""
