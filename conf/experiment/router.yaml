# @package _global_
# Route messages in two stages, supervised and then by preference: python -m crucible_hydra +experiment=router
pipeline:
  stages: [router_sft, router_dpo]
