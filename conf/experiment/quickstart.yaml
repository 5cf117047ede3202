# @package _global_
# Teach a 135M model to route messages, on a laptop: python -m crucible_hydra +experiment=quickstart
defaults:
  - override /data: quickstart

trainer:
  epochs: 2
eval:
  scorers: [exact_match]
  max_tokens: 12
