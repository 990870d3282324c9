"""Internal: what a device can do. No other package calls a device's own API."""
