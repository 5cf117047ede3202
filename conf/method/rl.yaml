# @package _global_
# Reinforcement learning from rewards: give method.rewards.
method:
  name: rl
  loss: importance_sampling
eval:
  max_tokens: ${method.max_tokens}
