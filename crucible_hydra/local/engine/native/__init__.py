"""Sampling on the CPU by a kernel of our own, whose results do not depend on the batch."""
