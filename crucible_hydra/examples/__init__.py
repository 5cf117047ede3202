"""The rewards and environments that the packaged experiments name. Copy them; they are not public API."""
