"""Dr. GRPO for small language models on one GPU."""
