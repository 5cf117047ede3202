"""One run from request to record: free checks, start or resume, training and test data."""
