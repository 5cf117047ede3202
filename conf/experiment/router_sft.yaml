# @package _global_
# The first stage of router, which teaches the form of an answer: python -m crucible_hydra +experiment=router_sft
defaults:
  - override /data: quickstart

data:
  test: null
trainer:
  max_steps: 20
eval:
  scorers: [exact_match]
  max_tokens: 12
