"""Running the engine and presenting its results: what Python and both commands share."""
