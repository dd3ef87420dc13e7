"""The form of every stored value: `OL`, a format byte, the SHA-256 of the plain bytes, and one Zstandard frame."""

import hashlib
import threading

import zstandard

from outlast.errors import DamagedError

FORMAT = 1
_MAGIC = b"OL"
_HEADER_BYTES = len(_MAGIC) + 1 + 32

# Most checkpoints are a few hundred bytes of the same field names. With these as a preset dictionary they shrink to
# a third. The bytes are part of format 1 and must never change.
_COMMON = (
    b'{"type":"turn.started","turn":1,"messages":[{"command":"","text":"","by":""}]}{"type":"turn.ended","turn":1,'
    b'"status":"completed","text":"{"type":"input.requested","turn":1,"kind":"approval","call":"c","tool":"shell",'
    b'"arguments":{"command":"","preview":"{"type":"input.resolved","turn":1,"decision":"approved","by":"--yes"}'
    b'"state":"complete","waiting_approval","pending":[{"ending":{"status":"completed","result":"applied":["'
    b'"cache_read_tokens":,"cache_write_tokens":{"role":"user","parts":[{"type":"reasoning","native":{"protocol":"'
    b'"status":"failed","reason":"tool_error","is_error":true,"effect":"write","can_reconcile":true,"before":"'
    b'"streaming":"s"}}\n[{"type":"step.started","turn":1,"step":"s","kind":"model_call","model":"openai:",'
    b'"worker":""}]\n{"head":{"events":,"steps":,"turn":{"model_calls":,"steps":{"":{"attempt":{"token":"'
    b'\n[{"type":"step.ended","turn":1,"step":"s","kind":"model_call","status":"completed","text":"","usage":{'
    b'"input_tokens":,"output_tokens":},"duration_ms":}]\n{"head":{"position":{"iteration":,"usage":{"input_tokens":,'
    b'"output_tokens":}},"events":,"tickets":,"turn":{"usage":{"input_tokens":,"output_tokens":},"steps":{"":null,"":{'
    b'"kind":"tool_call","call":"c-1"}},"calls":{"c-1":{"tool":"read_file"}}}},"regions":{"conversation":{"before":,'
    b'"entries":[{"message":{"role":"assistant","parts":[{"type":"tool_call","name":"","arguments":"{\\"path\\": \\"'
    b'\\"}","id":"c-1"}]}}]}}}\n[{"type":"step.started","turn":1,"step":"s","kind":"tool_call","call":"c-1","tool":"'
    b'","arguments":{"path":""},"effect":"read","worker":""}]\n{"head":{"events":,"steps":,"turn":{"steps":{"":{'
    b'"attempt":{"token":"","worker":"","incarnation":"","claimed_ms":17,"step":"s","started_ms":17}}},"calls":{"c-1":'
    b'{"effect":"read"}}}}}\n[{"type":"step.ended","turn":1,"step":"s","kind":"tool_call","call":"c-1","tool":"",'
    b'"status":"completed","output":"","duration_ms":}]\n{"head":{"position":{"tool_calls":},"events":,"tickets":,'
    b'"turn":{"calls":null,"steps":{"":null,"":{"kind":"model_call"}}}},"regions":{"conversation":{"before":,'
    b'"entries":[{"message":{"role":"tool","parts":[{"type":"tool_result","call":"c-1","content":[{"type":"text",'
    b'"text":""}]}]}}]}}}{"version":,"parent":"","at_ms":17,"summary":{"iteration":,"turn":1,"events":,"usage":{'
    b'"input_tokens":,"output_tokens":}}}'
)


class _Codec(threading.local):
    def __init__(self) -> None:
        preset = zstandard.ZstdCompressionDict(_COMMON, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        self.compressor = zstandard.ZstdCompressor(level=6, dict_data=preset, write_content_size=False)
        self.decompressor = zstandard.ZstdDecompressor(dict_data=preset)


_codec = _Codec()


class NewerFormatError(DamagedError):
    """The value is sound, as far as this code can tell, and a later release wrote it."""


def seal(plain: bytes) -> bytes:
    return _MAGIC + bytes([FORMAT]) + hashlib.sha256(plain).digest() + _codec.compressor.compress(plain)


def unseal(key: str, sealed: bytes | None) -> bytes:
    if sealed is None:
        raise damaged(key, "is missing")
    if len(sealed) < _HEADER_BYTES or not sealed.startswith(_MAGIC) or sealed[2] == 0:
        raise damaged(key, "is not an Outlast value")
    if sealed[2] > FORMAT:
        raise NewerFormatError(
            f"The stored value {key} has format {sealed[2]}, and this Outlast reads up to {FORMAT}. Upgrade Outlast."
        )
    try:
        # Read as a stream, so that no damaged size field decides how much memory to ask for.
        plain = _codec.decompressor.decompressobj().decompress(sealed[_HEADER_BYTES:])
    except zstandard.ZstdError:
        raise damaged(key, "cannot be decompressed") from None
    if hashlib.sha256(plain).hexdigest() != checksum(sealed):
        raise damaged(key, "fails its checksum")
    return plain


def checksum(sealed: bytes) -> str:
    return sealed[3:_HEADER_BYTES].hex()


def damaged(key: str, how: str) -> DamagedError:
    return DamagedError(f"The stored value {key} {how}. Restore the store from a backup.")
