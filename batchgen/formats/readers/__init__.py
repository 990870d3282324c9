"""Reads input files into records, one for each request."""
