"""The device abstraction. No other package calls a device's own API."""
