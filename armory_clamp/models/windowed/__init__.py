"""Recomputing, in each layer, only the window that a change to the input reaches."""
