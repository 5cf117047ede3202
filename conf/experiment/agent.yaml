# @package _global_
# Train an agent that calls an OpenAI client, as it is: python -m crucible_hydra +experiment=agent
# It needs the `openai` package: pip install 'crucible-hydra[agent]'
defaults:
  - override /method: rl

model:
  chat_template: ${packaged:data/examples/tools.jinja}
  max_length: 256
data:
  train: ${packaged:data/examples/orders.jsonl}
  eval_fraction: 0.25
method:
  agent: crucible_hydra.examples.agent.support
  max_tokens: 32
  max_turns: 2
optimizer:
  learning_rate: 3.0e-4
trainer:
  batch_size: 4
eval:
  every: 5
