"""Streams a user's text file line by line, so that a table of images need not fit in memory."""

import io
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import webencodings

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files.text import check_file_size, decode_bytes, read_text, wrap_errors

_HELD_WHOLE = 4_000_000  # bytes
_BLOCK = 1 << 20


class TextFile:
    """A text file that is decoded as by `read_text`, and can be read any number of times."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def is_large(self) -> bool:
        """Whether the file is so large that it is read in blocks, and not held in memory."""
        with wrap_errors(self.path):
            return self.path.stat().st_size > _HELD_WHOLE

    @cached_property
    def full_text(self) -> str:
        """Returns the file's entire text."""
        if not self.is_large:
            return read_text(self.path)
        check_file_size(self.path)
        return "".join(self._read_decoded_blocks())

    def read_lines(self) -> Iterator[str]:
        """Yields each line, without its line ending."""
        pending, length = list[str](), 0
        for block in self._read_decoded_blocks() if self.is_large else [self.full_text]:
            first, *rest = block.split("\n")
            pending.append(first)
            if (length := length + len(first)) > limits.TEXT_BYTES:
                raise InputError(
                    f"{self.path}: has a line of more than {limits.TEXT_BYTES:,} characters. Put "
                    "each row on a line of its own."
                )
            if rest:
                yield "".join(pending)
                yield from rest[:-1]
                pending, length = rest[-1:], len(rest[-1])
        yield "".join(pending)

    def _read_decoded_blocks(self) -> Iterator[str]:
        with wrap_errors(self.path), self.path.open("rb") as stream:
            data = iter(partial(stream.read, _BLOCK), b"")
            blocks, _ = webencodings.iter_decode(data, self._encoding, "strict")
            line_ends = io.IncrementalNewlineDecoder(None, translate=True)
            for block in chain(blocks, [""]):
                yield line_ends.decode(block, final=not block)

    @cached_property
    def _encoding(self) -> object:
        """Detects the encoding from non-ASCII cells only, since detection runs at 10 MB/s."""
        with self.path.open("rb") as stream:
            if (start := stream.read(2)) in (b"\xff\xfe", b"\xfe\xff"):  # UTF-16's byte-order mark
                return decode_bytes(start, self.path)[1]
            stream.seek(0)
            sample = bytearray()
            while len(sample) < _BLOCK and (block := stream.read(_BLOCK)):
                if not (block := block + stream.readline(limits.TEXT_BYTES)).isascii():
                    cells = block.replace(b",", b"\t").split(b"\t")
                    sample += b" ".join(cell for cell in cells if not cell.isascii()) + b" "
        return decode_bytes(bytes(sample), self.path)[1]
