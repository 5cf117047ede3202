"""Held-out loss, scorers and comparison."""
