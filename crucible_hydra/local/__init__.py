"""The local Tinker-compatible service. Only this package needs torch."""
