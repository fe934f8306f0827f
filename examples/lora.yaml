# SmolLM2-1.7B-Instruct with LoRA on GSM8K, for three and a half minutes.
preset: gpu
run: lora
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
steps: 85
rollout:
  prompts: 64
  group_size: 8
update:
  lora_rank: 16
  learning_rate: 2.0e-4
  extremes: null
  entropy_bonus: 0
train:
  max_minutes: 3.5
  validate_every: 1000
