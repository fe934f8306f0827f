# The defaults and presets of 0.2. In its runs, what differs from these counts as given.
defaults:
  preset: gpu
  run: gpu
  model: Qwen/Qwen2.5-0.5B-Instruct
  model_revision: null
  data: openai/gsm8k
  steps: 300
  seed: 0
  kernels: cute
  gpu: null
  container: containers/drgrpo.sif
  dataset.revision: null
  dataset.subset: null
  dataset.question_column: null
  dataset.answer_column: null
  dataset.header: true
  dataset.encoding: null
  dataset.decimal_mark: null
  dataset.validation_size: 256
  dataset.test_size: 256
  dataset.seed: 0
  dataset.generated_train_size: 2048
  dataset.generated_largest_number: 12
  prompt.system: null
  prompt.template: '{question}

    Think step by step, then give the answer on a last line as: #### NUMBER'
  prompt.default_system: true
  prompt.chat: true
  prompt.thinking: false
  prompt.max_tokens: 512
  reward.correct: 1.0
  reward.wrong_number: 0.0
  reward.cut_off: 0.0
  reward.grading: lenient
  reward.marker: hashes
  reward.checker: builtin
  reward.functions: []
  rollout.prompts: 32
  rollout.group_size: 16
  rollout.max_new_tokens: 384
  rollout.temperature: 1.0
  rollout.top_k: null
  rollout.top_p: 1.0
  rollout.revisit: 0.0
  update.loss: dr_grpo
  update.advantage: null
  update.extremes: null
  update.learning_rate: 2.0e-06
  update.schedule: constant
  update.warmup_steps: 0
  update.betas:
  - 0.9
  - 0.95
  update.epochs: 1
  update.minibatches: 1
  update.clip: 0.2
  update.clip_high: null
  update.kl: 0.0
  update.entropy_bonus: 0.0
  update.entropy_target: null
  update.gradient_clip: 1.0
  update.importance_cap: null
  update.micro_batch_tokens: null
  update.lora_rank: null
  update.lora_alpha: 32.0
  train.validate_every: 25
  train.pass_at: null
  train.checkpoint_every: 100
  train.keep_checkpoints: 2
  train.resume_after_upgrade: false
  train.max_minutes: null
  train.keep_best: false
  train.further: false
  evaluation.max_new_tokens: 512
  evaluation.pass_at: []
  evaluation.pass_at_temperature: 1.0
  bench.workloads:
  - small
  - wide
  bench.ladder: short
  bench.peers:
  - vllm
  - trl
  - generate_batch
  bench.vllm_python: null
  bench.real_model: HuggingFaceTB/SmolLM2-360M-Instruct
  bench.real_data: openai/gsm8k
  bench.repeats: 5
  bench.repeat_seconds: 10.0
  bench.parallel: 8
  bench.timeout_seconds: 900.0
  bench.traces: false
  wandb.mode: auto
  wandb.project: drgrpo
  wandb.entity: null
  sweep.seeds:
  - 0
  - 1
  sweep.settings: {}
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
