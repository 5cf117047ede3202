# @package _global_
# On-policy distillation: give method.teacher.
method:
  name: distill
  group_size: 4
eval:
  max_tokens: ${method.max_tokens}
