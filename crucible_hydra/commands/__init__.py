"""One module per use case. Each builds the parts it needs and owns their lifetime."""
