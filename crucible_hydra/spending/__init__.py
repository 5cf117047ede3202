"""Prices, usage, and the budget that every paid call passes."""
