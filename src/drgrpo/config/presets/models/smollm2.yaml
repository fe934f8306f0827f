# Applies to a model whose name holds this file's, or to a folder whose config.json has these values.
recognise:
  model_type: llama
  vocab_size: 49152
settings:
  prompt:
    # An instruction, or the chat template's own system turn, costs accuracy and length.
    template: "{question}"
    default_system: false
  rollout:
    max_new_tokens: 320
  update:
    learning_rate: 2.5e-5
