"""One module for each command, with the Python function of its name."""
