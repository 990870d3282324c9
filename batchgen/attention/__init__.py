"""One attention contract, our backends and plugins', and the choice among them."""
