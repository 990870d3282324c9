"""From users' requests to core requests, and from core outputs back to results."""
