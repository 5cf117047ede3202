"""OpenAI's dialect in front of any sampler. `serve`, the local service and agents in training share it."""
