"""Internal: files in, files out."""
