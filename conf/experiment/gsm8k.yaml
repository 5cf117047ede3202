# @package _global_
# Grade-school maths with Qwen3-8B on hosted Tinker: python -m crucible_hydra plan +experiment=gsm8k
defaults:
  - override /service: tinker
  - override /model: qwen3-8b
  - override /optimizer: linear
  - override /data: gsm8k

trainer:
  batch_size: 64
  budget_usd: 5
eval:
  scorers: [numeric]
  max_tokens: 512
