"""Experiments in a row: each stage starts from the best checkpoint of the one before."""
