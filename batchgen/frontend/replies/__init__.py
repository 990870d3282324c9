"""From an output's tokens to its text, reasoning and tool calls."""
