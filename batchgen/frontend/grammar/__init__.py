"""Structured output: from schemas and tools to masks of tokens."""
