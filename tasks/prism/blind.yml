# The control `blind`: the same prompt with an empty caption, and the options in the same order.
metadata:
  version: 1
