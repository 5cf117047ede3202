"""Turns conversations into cached tokens."""
