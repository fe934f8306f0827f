# snakemake sweep --profile profiles/slurm --config gpu=A100      (see docs/clusters.md)
# With no accounting database, add --slurm-status-command squeue.

executor: slurm
jobs: 16
latency-wait: 60

# The cores of each job that uses the GPU.
cores: 8

# Every job is given a GPU of its own, so this is how many are held at once.
resources:
  gpu: 16

default-resources:
  mem_mb: 8000
  runtime: 30 # minutes
  # slurm_partition: gpu
  # slurm_account: my-lab

set-resources:
  # Every rule that uses the GPU takes this block.
  build_kernels: &card
    runtime: 30
    # gpu_model: a100 # not under default-resources, where CPU jobs would ask for the card too
  verify_kernels: *card
  train: &long
    <<: *card
    mem_mb: 32000
    runtime: 240
  evaluate: *long
  microbench: *long
  time_baseline: &ladder
    <<: *card
    mem_mb: 64000 # systems warm up side by side, each with its own compiler
    runtime: 60
  time_fused: *ladder
  compare_peers: *ladder
