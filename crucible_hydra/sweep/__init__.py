"""Many runs: search spaces, pruning and the leaderboard."""
