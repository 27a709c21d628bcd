"""The interface to lm-evaluation-harness: task files, the task class, logs and guards."""
