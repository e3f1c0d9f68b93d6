"""Fitting constraints to clean frames, and telling whether a fit suits other frames."""
