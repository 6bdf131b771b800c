"""From a checkpoint to a model: reading files, one short function for each family, and preparing the result."""
