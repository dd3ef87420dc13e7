"""Images and files in a form that a server takes. One that it would refuse would fail every later request too."""

import base64
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from outlast.core.content import File, Image, Part, Text
from outlast.core.text import one_line

PDF = "application/pdf"
IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})

# The bytes decide, not the declared type: servers refuse an image whose type is wrong.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"%PDF-"),
}


@dataclass(frozen=True)
class Attachment:
    name: str
    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def pieces(parts: Iterable[Part], carried: Collection[str], max_image_bytes: int) -> list[str | Attachment]:
    """Text and attachments in order. Neighbouring text is joined, and blank text is left out."""
    found: list[str | Attachment] = []
    for part in parts:
        if isinstance(part, Text | Image | File):
            piece = part.text if isinstance(part, Text) else _attach(part, carried, max_image_bytes)
            if isinstance(piece, str) and found and isinstance(found[-1], str):
                found[-1] += piece if found[-1].endswith("\n") or not (found[-1] and piece) else f"\n{piece}"
            else:
                found.append(piece)
    return [piece for piece in found if not isinstance(piece, str) or piece.strip()]


def _attach(part: Image | File, carried: Collection[str], max_image_bytes: int) -> str | Attachment:
    name = one_line(part.name, 200) if isinstance(part, File) else ""
    media_type = next((kind for kind, signature in _SIGNATURES.items() if signature.match(part.data)), None)
    too_large = media_type in IMAGES and len(part.data) > max_image_bytes
    if media_type is not None and media_type in carried and not too_large:
        return Attachment(name or "attachment", media_type, part.data)
    if media_type is None and isinstance(part, File) and (text := _decode(part.data)) is not None:
        return f"[File {name}]\n{text}\n[End of file {name}]"
    what = f"File {name}" if isinstance(part, File) else "Image"
    why = "it is too large for this model" if too_large else "this model cannot read it"
    return f"[{what} ({one_line(part.media_type, 100)}, {len(part.data):,} bytes) is not shown: {why}.]"


def _decode(data: bytes) -> str | None:
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
