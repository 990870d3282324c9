"""Vision towers, which turn an image into the embeddings of some of a prompt's tokens."""
