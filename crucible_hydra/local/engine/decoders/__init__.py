"""The ways to add a token to many rows at once. The scheduler knows them only as a `Decoder`."""
