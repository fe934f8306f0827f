# The runs behind results/reference/: SmolLM2-360M-Instruct on GSM8K, and every timing.
# docs/learning.md and docs/performance.md have the commands.
preset: gpu
run: smollm2
model: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 240
dataset:
  validation_size: 1024
prompt:
  system: ""
rollout:
  max_new_tokens: 320
  temperature: 0.8
  revisit: 0.5
update:
  learning_rate: 2.0e-5
  schedule: linear
train:
  validate_every: 30
  checkpoint_every: 240
bench:
  workloads: [small, wide, ragged, capped]
  ladder: full
  peers: [vllm, trl]
  repeat_seconds: 4
  parallel: 16
