# A second seed of the ten-minute recipe, and the timings against TRL and vLLM.
preset: gpu
run: seed1
seed: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: gsm8k  # a folder with GSM8K's train.jsonl and test.jsonl
train:
  max_minutes: 10
bench:
  workloads: [small, wide, ragged, real, capped, tight, lora_3b, full_3b, long_6, long_20, tools]
  ladder: full
  real_data: gsm8k
  peers: [vllm, trl, trl_vllm, trl_drgrpo, drgrpo_portable]
  vllm_python: ~/vllm/bin/python
