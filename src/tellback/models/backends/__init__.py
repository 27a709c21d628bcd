"""The back ends, which validate and load the harness's models, and their generation engines."""
