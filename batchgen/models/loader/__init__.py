"""From a folder or a name on the hub to a decoder with its weights on the device."""
