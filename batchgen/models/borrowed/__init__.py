"""Models that our decoder does not describe, run by transformers' code with our attention."""
