name: Qwen/Qwen3.6-35B-A3B
max_length: 8192
template_args:
  enable_thinking: false
