# `schema` holds every key with its default (crucible_hydra/config/schema.py); `--cfg job` prints them.
defaults:
  - schema
  - _self_
  - service: local
  - model: smollm2-135m
  - lora: default
  - optimizer: default
  - checkpoint: default
  - data: custom
  - method: sft
  - sweep: grid
  - override hydra/sweeper: crucible
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

optimizer:
  learning_rate: null  # the method's own for the model

hydra:
  output_subdir: null
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}/launcher
    subdir: ${hydra.job.num}
