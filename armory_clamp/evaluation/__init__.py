"""Scoring detections and defenses."""
