# @package _global_
model:
  name: Qwen/Qwen3.5-4B
  max_length: 8192
  template_args:
    enable_thinking: false
optimizer:
  learning_rate: 3.375e-4  # tinker-cookbook 0.8.1's starting point for this model
