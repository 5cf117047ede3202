"""The Tinker protocol: messages, transport, futures and Session."""
