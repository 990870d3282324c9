"""Internal: options, sampling parameters, requests, results and errors. No torch."""
