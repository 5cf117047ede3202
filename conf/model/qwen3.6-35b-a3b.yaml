# @package _global_
model:
  name: Qwen/Qwen3.6-35B-A3B
  max_length: 8192
  template_args:
    enable_thinking: false
optimizer:
  learning_rate: 3.75e-4  # tinker-cookbook 0.8.1's starting point for this model
