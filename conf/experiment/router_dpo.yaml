# @package _global_
# The second stage of router, which prefers the right queue to a wrong one: python -m crucible_hydra +experiment=router
defaults:
  - override /data: pairs
  - override /method: dpo

method:
  sft_weight: 0.5
trainer:
  max_steps: 10
eval:
  scorers: [exact_match]
  max_tokens: 12
