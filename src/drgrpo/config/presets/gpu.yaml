# A recipe that learns in a few minutes on one GPU. A file in models/ may adjust it to the model.
steps: 240
dataset:
  validation_size: 1024
rollout:
  max_new_tokens: 512  # Qwen2.5-0.5B-Instruct writes about 310 tokens on GSM8K
  temperature: 0.8
  revisit: 0.5
update:
  learning_rate: 3.0e-6
  schedule: linear
train:
  validate_every: 30
  checkpoint_every: 120
bench:
  repeat_seconds: 4
  parallel: 16
