# @package _global_
# Teach a 135M model to prefer the right queue: python -m crucible_hydra +experiment=preferences
defaults:
  - override /data: pairs
  - override /method: dpo

trainer:
  epochs: 2
