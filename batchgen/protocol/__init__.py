"""Plain data: options, requests, results and the messages at the engine's boundaries."""
