"""The one table: a row for each checkpoint, and columns for benchmarks and their domains."""
