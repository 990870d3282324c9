"""The files that jobs read and write. Nothing here knows an engine."""
