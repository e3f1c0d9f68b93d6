"""Detectors as ART estimators, and cheap gradients through them."""
