"""Recognises formats that tellback does not read, so that an error can name them."""

import re
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 1024  # bytes
_BEFORE_MARKUP = rb"(?is)(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(?><\?xml[^>]*>\s*|<!--.*?-->\s*)*"
# Each signature, without any zero bytes, and what to say of a file that starts with it.
_SIGNATURES = {
    rb"(?s).{1,4}ftyp(?:hei[cxms]|hev[cx]|m[is]f1)": "a HEIC photo. Convert it to JPEG or PNG",
    rb"\xff\x0a|\x0cJXL ": "a JPEG XL image. Convert it to JPEG or PNG",
    rb"%PDF-": "a PDF document. Export what you need from it",
    _BEFORE_MARKUP + rb"<(?:svg|!doctype svg)\b": "an SVG drawing. Convert it to PNG",
    _BEFORE_MARKUP + rb"<(?:!doctype html|html|head|body|meta|table)\b": (
        "an HTML page, as a download gives when it needs a login or links to a preview. Download "
        "or export the file itself"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
}


def describe_foreign_format(path: Path) -> str | None:
    """Returns a sentence such as "is a PDF document. …", or None for any other file."""
    start = b""
    with suppress(OSError), path.open("rb") as stream:
        start = stream.read(_HEAD_BYTES).replace(b"\0", b"")  # so that UTF-16 text matches too
    for signature, description in _SIGNATURES.items():
        if re.match(signature, start):
            return f"is {description}."
    return None
