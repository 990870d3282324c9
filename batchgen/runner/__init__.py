"""One step on the device, from a scheduled batch to its sampled tokens."""
