"""Turns rows into conversations."""
