"""Internal: requests in, results out."""
