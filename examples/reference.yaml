# The run behind results/reference/: SmolLM2-360M-Instruct on GSM8K, and every timing.
#     snakemake --cores 1 reproduce --configfile examples/reference.yaml
preset: gpu
run: smollm2
model: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 160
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
  validate_every: 20
  checkpoint_every: 200
bench:
  workloads: [small, wide, ragged, capped]
  ladder: full
  peers: [vllm, trl]
  repeat_seconds: 4
  parallel: 16
