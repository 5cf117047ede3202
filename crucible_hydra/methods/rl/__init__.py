"""Training on the model's own samples: reinforcement learning, and the parts that distillation shares."""
