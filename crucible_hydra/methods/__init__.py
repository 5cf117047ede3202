"""Everything that differs between kinds of training. Nothing outside this package asks which one is running."""
