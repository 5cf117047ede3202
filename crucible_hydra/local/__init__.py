"""A Tinker-compatible service that trains on this machine: `server` speaks HTTP and `engine` runs the models."""
