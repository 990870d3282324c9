"""From results to the bytes of an output, and back."""
