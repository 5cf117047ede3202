# @package _global_
# Make the 135M model reply as the 360M one does: python -m crucible_hydra +experiment=distill
defaults:
  - override /data: quickstart
  - override /method: distill

data:
  test: null
  system: Reply to the customer.
method:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 16
trainer:
  max_steps: 20
eval:
  every: 10
