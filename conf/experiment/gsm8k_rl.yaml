# @package _global_
# Reward right answers to GSM8K with Qwen3-8B on hosted Tinker: python -m crucible_hydra plan +experiment=gsm8k_rl
defaults:
  - override /service: tinker
  - override /model: qwen3-8b
  - override /data: gsm8k
  - override /method: rl

data:
  system: Work step by step, and put the final number in \boxed{}.
method:
  rewards: [numeric]
  group_size: 16
  max_tokens: 512
  lag: 1
trainer:
  batch_size: 64
  max_steps: 30
  budget_usd: 25
eval:
  every: 10
