"""Saving, ranking, retaining and downloading checkpoints."""
