"""One decoder, a description of each family, and reading checkpoints."""
