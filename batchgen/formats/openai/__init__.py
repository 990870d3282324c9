"""OpenAI's Batch format, in and out."""
