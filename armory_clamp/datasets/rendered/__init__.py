"""Labelled depth maps, rendered afresh for each training step of the depth model."""
