"""Which tokens run in each step, and in which pages. Nothing here imports torch."""
