"""Distribution-clamping defenses and patch attacks for object detectors."""

__version__ = "0.3.0"
