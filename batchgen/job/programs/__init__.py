"""Jobs of several steps: an async function for each row, and thousands of rows on one engine."""
