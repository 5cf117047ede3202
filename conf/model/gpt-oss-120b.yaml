name: openai/gpt-oss-120b
max_length: 8192
template_args:
  reasoning_effort: low  # gpt-oss cannot turn thinking off
