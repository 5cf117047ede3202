"""Asking a trained model: one reply, or an answer for every row of a file."""
