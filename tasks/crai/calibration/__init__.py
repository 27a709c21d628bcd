"""Fitting a judge to human scores, and showing it beside its controls."""
