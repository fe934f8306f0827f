# The settings of "Making Dr GRPO go brrr" (kyrieblunders.bearblog.dev, June 2026).
steps: 1000
reward:
  wrong_number: 0.1
rollout:
  prompts: 2
  group_size: 8
  max_new_tokens: 256
  temperature: 1.0
  top_p: 0.95
  revisit: 0.0
update:
  learning_rate: 1.0e-6
  epochs: 2
  minibatches: 1
  clip: 0.2
  kl: 0.04
  gradient_clip: 1.0
train:
  validate_every: 100
  checkpoint_every: 250
evaluation:
  max_new_tokens: 512
