"""Where two files of results differ. It needs no model and no torch."""
