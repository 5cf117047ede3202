"""Our own HTTP client for the Tinker protocol."""
