"""Turns conversations into tokens."""
