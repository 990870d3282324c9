"""From a transformers config to a `Spec`, with one short function for each family."""
