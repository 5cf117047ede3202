# @package _global_
# Teach a 135M model to prefer the right queue: python -m crucible_hydra +experiment=preferences
defaults:
  - override /data: pairs
  - override /method: dpo

optimizer:
  learning_rate: 3.0e-4
trainer:
  epochs: 2
