name: Qwen/Qwen3.5-4B
max_length: 8192
template_args:
  enable_thinking: false
