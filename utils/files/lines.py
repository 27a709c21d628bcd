"""A user's text file by its lines, so that a table of images need not fit in memory."""

import io
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import webencodings

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files.text import check_size, decoded, read_text, reading

_HELD_WHOLE = 4_000_000  # bytes
_BLOCK = 1 << 20


class TextFile:
    """Reads as `read_text` does, and can be read any number of times."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def is_large(self) -> bool:
        with reading(self.path):
            return self.path.stat().st_size > _HELD_WHOLE

    @cached_property
    def whole(self) -> str:
        if not self.is_large:
            return read_text(self.path)
        check_size(self.path)
        return "".join(self._blocks())

    def lines(self) -> Iterator[str]:
        """Each line, without its end."""
        begun, length = list[str](), 0
        for block in self._blocks() if self.is_large else [self.whole]:
            first, *rest = block.split("\n")
            begun.append(first)
            if (length := length + len(first)) > limits.TEXT_BYTES:
                raise InputError(
                    f"{self.path}: has a line of more than {limits.TEXT_BYTES:,} characters. Put "
                    "each row on a line of its own."
                )
            if rest:
                yield "".join(begun)
                yield from rest[:-1]
                begun, length = rest[-1:], len(rest[-1])
        yield "".join(begun)

    def _blocks(self) -> Iterator[str]:
        with reading(self.path), self.path.open("rb") as stream:
            data = iter(partial(stream.read, _BLOCK), b"")
            blocks, _ = webencodings.iter_decode(data, self._encoding, "strict")
            line_ends = io.IncrementalNewlineDecoder(None, translate=True)
            for block in chain(blocks, [""]):
                yield line_ends.decode(block, final=not block)

    @cached_property
    def _encoding(self) -> object:
        """The detector reads only 10 MB a second, so it gets just the cells beyond ASCII."""
        with self.path.open("rb") as stream:
            if (start := stream.read(2)) in (b"\xff\xfe", b"\xfe\xff"):  # UTF-16's byte-order mark
                return decoded(start, self.path)[1]
            stream.seek(0)
            telling = bytearray()
            while len(telling) < _BLOCK and (block := stream.read(_BLOCK)):
                if not (block := block + stream.readline(limits.TEXT_BYTES)).isascii():
                    cells = block.replace(b",", b"\t").split(b"\t")
                    telling += b" ".join(cell for cell in cells if not cell.isascii()) + b" "
        return decoded(bytes(telling), self.path)[1]
