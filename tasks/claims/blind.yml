# The control `blind` is the task as it is, with an empty caption. A sound reader scores 0.
metadata:
  version: 3
