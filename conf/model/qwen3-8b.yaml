# @package _global_
model:
  name: Qwen/Qwen3-8B
  max_length: 8192
  template_args:
    enable_thinking: false
optimizer:
  learning_rate: 7.5e-4  # tinker-cookbook 0.8.1's starting point for this model
