"""Files to conversations to tokens and weights to batches."""
