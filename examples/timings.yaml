# The timings in results/reference/. docs/performance.md has the commands.
preset: gpu
run: timings
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: gsm8k
bench:
  workloads: [small, wide, real, capped, tight, lora_3b, full_3b, shapes]
  real_data: gsm8k  # a folder with GSM8K's train.jsonl and test.jsonl
  peers: [drgrpo_portable]
