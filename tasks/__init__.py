"""What is measured: one folder per benchmark, each a set of YAML tasks and their hooks."""
