# The presets of 0.2. In its runs, what differs from these counts as given.
defaults: # only those that have since changed
  reward.cut_off: 0.0
  reward.marker: hashes
  reward.checker: builtin
gpu:
  steps: 360
  dataset.validation_size: 1024
  rollout.prompts: 128
  rollout.max_new_tokens: 512
  rollout.temperature: 0.8
  rollout.revisit: 0.5
  update.learning_rate: 3.0e-06
  update.schedule: linear
  update.warmup_steps: 5
  update.extremes: 4
  update.entropy_bonus: 0.004
  update.entropy_target: 0.45
  train.validate_every: 40
  train.pass_at: 4
  train.checkpoint_every: 120
  bench.repeat_seconds: 4
  bench.parallel: 16
cpu:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: generated
  steps: 20
  dataset.validation_size: 32
  dataset.test_size: 128
  dataset.generated_largest_number: 9
  prompt.system: ''
  prompt.template: '{question} Answer in one short sentence.'
  rollout.prompts: 4
  rollout.group_size: 8
  rollout.max_new_tokens: 28
  rollout.temperature: 0.8
  rollout.revisit: 0.0
  update.learning_rate: 2.0e-05
  update.minibatches: 1
  evaluation.max_new_tokens: 48
article:
  steps: 1000
  reward.wrong_number: 0.1
  rollout.prompts: 2
  rollout.group_size: 8
  rollout.max_new_tokens: 256
  rollout.temperature: 1.0
  rollout.top_p: 0.95
  rollout.revisit: 0.0
  update.learning_rate: 1.0e-06
  update.epochs: 2
  update.minibatches: 1
  update.clip: 0.2
  update.kl: 0.04
  update.gradient_clip: 1.0
  train.validate_every: 100
  train.checkpoint_every: 250
models:
  smollm2:
    recognise:
      model_type: llama
      vocab_size: 49152
    settings:
      prompt.template: '{question}'
      prompt.default_system: false
      rollout.max_new_tokens: 320
      update.learning_rate: 2.5e-05
  smollm2-1.7b:
    recognise:
      model_type: llama
      vocab_size: 49152
      hidden_size: 2048
    settings:
      steps: 150
      rollout.group_size: 8
      update.learning_rate: 1.2e-05
      update.extremes: 2
      train.validate_every: 30
      train.pass_at: null
