"""The side that faces lm-evaluation-harness: task files, its task class, logs and guards."""
