"""Models that give an embedding or scores: their configuration, and their dense layers."""
