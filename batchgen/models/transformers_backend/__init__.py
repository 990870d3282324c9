"""Models that our decoder lacks, run by transformers' code with our attention."""
