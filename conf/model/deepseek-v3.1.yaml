# Hosted Tinker has probably retired this model.
name: deepseek-ai/DeepSeek-V3.1
max_length: 8192
template_args:
  thinking: false
