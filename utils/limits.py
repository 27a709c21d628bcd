"""Sizes far above real use. Past them, input is refused before it costs time or memory."""

IMAGE_PIXELS = 80_000_000
REPLY_CHARACTERS = 500_000
JSON_DEPTH = 64
FRAMES = 512
