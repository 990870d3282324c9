"""Internal: from results to the bytes of an output, and a job's summary."""
