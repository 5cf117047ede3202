# @package _global_
# Teach a 256M model to name the parts in generated drawings: python -m crucible_hydra +experiment=pictures
defaults:
  - override /model: smolvlm-256m

data:
  train: python:crucible_hydra.examples.pictures.training_parts
  eval: python:crucible_hydra.examples.pictures.held_out_parts
  prompt_template: Which part is this?
trainer:
  epochs: 3
  batch_size: 4
eval:
  scorers: [exact_match]
  max_tokens: 6
