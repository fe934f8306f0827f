# The ten-minute recipe of docs/learning.md. A file in models/ may adjust it to the model.
steps: 360
dataset:
  validation_size: 1024
rollout:
  prompts: 128
  max_new_tokens: 512  # Qwen2.5-0.5B-Instruct writes about 310 tokens on GSM8K
  temperature: 0.8
  revisit: 0.5
update:
  learning_rate: 3.0e-6
  schedule: linear
  warmup_steps: 5
  extremes: 4
  entropy_bonus: 0.004
  entropy_target: 0.45
train:
  validate_every: 40
  pass_at: 4
  checkpoint_every: 120
evaluation:
  max_new_tokens: 512
bench:
  repeat_seconds: 4
  parallel: 16
