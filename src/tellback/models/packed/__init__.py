"""The fast back end: shared prompt prefixes are computed once, on the harness's own models."""
