"""Internal: from a file's bytes to records. A record that cannot be read spoils no other."""
