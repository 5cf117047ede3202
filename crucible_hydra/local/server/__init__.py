"""The HTTP side of the local service. It imports no torch, so it answers while models load."""
