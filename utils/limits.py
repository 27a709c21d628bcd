"""Limits on the size of input, far above real use, which protect time and memory."""

IMAGE_PIXELS = 80_000_000
REPLY_CHARACTERS = 500_000
JSON_DEPTH = 64
FRAMES = 512
ROWS = 2_000_000  # in one file
CELLS = 20_000_000  # in one file
CELL_CHARACTERS = 100_000_000  # a cell may hold an image
TEXT_BYTES = 250_000_000  # of one line, or of a file that must be read whole
# A workbook or a Parquet file may unpack to so many bytes, and so many times its own size.
UNPACKED_BYTES, UNPACKED_TIMES = 250_000_000, 10
YAML_CHARACTERS = 2_000_000  # with every alias written out
INCLUDED_FILES = 100  # by one task
