# Laid over smollm2.yaml.
recognise:
  model_type: llama
  vocab_size: 49152
  hidden_size: 960
settings:
  update:
    optimizer: muon
    learning_rate: 3.5e-5
