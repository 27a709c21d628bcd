"""CRAI-Bench (ImageEval 2026, task 2)."""
