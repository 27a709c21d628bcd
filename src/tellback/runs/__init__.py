"""The run folder: a stored format that every later release must open."""
