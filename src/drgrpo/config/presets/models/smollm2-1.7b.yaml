# Laid over smollm2.yaml. Its steps cost more, so ten minutes hold fewer and smaller ones.
recognise:
  model_type: llama
  vocab_size: 49152
  hidden_size: 2048
settings:
  steps: 150
  rollout:
    group_size: 8
  update:
    learning_rate: 1.2e-5
    extremes: 2
  train:
    validate_every: 30
    pass_at: null
