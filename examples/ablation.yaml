# What each part of the default recipe adds, at equal minutes. docs/learning.md has the results.
preset: gpu
run: recipe
model: HuggingFaceTB/SmolLM2-360M-Instruct
update:
  optimizer: adamw
  learning_rate: 2.5e-5
train:
  max_minutes: 2
  # So that all the time goes to steps. Validation runs before the first and after the last.
  validate_every: 1000
  checkpoint_every: 1000
sweep:
  seeds: [0, 1]
  evaluate: false
  variants:
    default: {}
    no_extremes: {update.extremes: null}
    no_bonus: {update.entropy_bonus: 0}
    dr_grpo: {update.extremes: null, update.entropy_bonus: 0, rollout.revisit: 0}
    grpo: {update.extremes: null, update.entropy_bonus: 0, rollout.revisit: 0, update.loss: grpo}
