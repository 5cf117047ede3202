"""The schema, and composing it with Hydra."""
