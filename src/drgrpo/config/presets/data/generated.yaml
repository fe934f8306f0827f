# Laid over cpu.yaml with `data: generated`, whose answers take a few words.
prompt:
  template: "{question} Answer in one short sentence."
rollout:
  max_new_tokens: 28
evaluation:
  max_new_tokens: 48
