name: Qwen/Qwen3-8B
max_length: 8192
template_args:
  enable_thinking: false
