# @package _global_
# Reward one courteous sentence in reply to a customer: python -m crucible_hydra +experiment=rewards
defaults:
  - override /data: quickstart
  - override /method: rl

data:
  test: null
  system: Reply to the customer.
method:
  rewards: [crucible_hydra.examples.replies.courteous, crucible_hydra.examples.replies.one_sentence]
  max_tokens: 24
trainer:
  batch_size: 4
  max_steps: 20
eval:
  every: 10
