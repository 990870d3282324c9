"""Quantised checkpoints: what their configs ask for, and how each format lays out its tensors."""
