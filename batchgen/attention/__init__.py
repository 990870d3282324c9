"""Internal: one attention contract, three backends, and the choice among them."""
