"""One run of a file: from its rows to requests, and from their results to an output."""
