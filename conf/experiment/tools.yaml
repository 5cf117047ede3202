# @package _global_
# Learn to look an order up with a tool, and report it: python -m crucible_hydra +experiment=tools
defaults:
  - override /method: rl

model:
  chat_template: ${packaged:data/examples/tools.jinja}
  max_length: 256
data:
  train: ${packaged:data/examples/orders.jsonl}
  eval_fraction: 0.25
method:
  environment: crucible_hydra.examples.orders.Orders
  rewards: [crucible_hydra.examples.orders.tells_status]
  max_tokens: 32
  max_turns: 2
trainer:
  batch_size: 4
eval:
  every: 5
