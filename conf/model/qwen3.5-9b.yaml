# @package _global_
model:
  name: Qwen/Qwen3.5-9B
  max_length: 8192
  template_args:
    enable_thinking: false
optimizer:
  learning_rate: 4.125e-4  # tinker-cookbook 0.8.1's starting point for this model
