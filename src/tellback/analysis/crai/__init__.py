"""Calibrating a CRAI judge to human scores, and checking a submission."""
