"""Internal: token ids in, token ids out."""
