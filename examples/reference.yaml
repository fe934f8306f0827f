# Plain Dr. GRPO for SmolLM2-360M-Instruct on GSM8K: small steps, every completion, no bonus.
preset: gpu
run: smollm2
model: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 240
dataset:
  validation_size: 1024
prompt:
  # The bare question. SmolLM2's chat template would add a system turn, which costs accuracy.
  chat: false
  template: "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
rollout:
  prompts: 32
  max_new_tokens: 320
  temperature: 0.8
  revisit: 0.5
update:
  optimizer: adamw
  learning_rate: 2.0e-5
  schedule: linear
  warmup_steps: 0
  extremes: null
  entropy_bonus: 0
train:
  validate_every: 30
  pass_at: null
  checkpoint_every: 240
