"""Internal: between text and token ids."""
