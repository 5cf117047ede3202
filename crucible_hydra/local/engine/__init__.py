"""Everything that needs torch. Only the worker thread imports or calls it."""
