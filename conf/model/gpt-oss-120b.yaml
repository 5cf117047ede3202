# @package _global_
model:
  name: openai/gpt-oss-120b
  max_length: 8192
  template_args:
    reasoning_effort: low  # gpt-oss cannot turn thinking off
optimizer:
  learning_rate: 4.35e-4  # tinker-cookbook 0.8.1's starting point for this model
