"""Recognizes files that are not text to train on, from a file's name and its first decompressed bytes."""

import codecs
import re
from pathlib import Path

from tf_ptb.text.io import reading

_SECRET_NAME_REGEX = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)\w*(\.pub)?|(secrets?|credentials?)(\.(json|ya?ml|toml|ini|csv))?"
    r"|.*\.(env(\.\w+)?|pem|key|p12|pfx|jks|ppk|kdbx|tfvars|tfstate)",
    re.IGNORECASE,
)
_PRIVATE_KEY_REGEX = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_WORD_PROCESSOR_SUFFIXES = (".docx", ".doc", ".odt", ".xlsx", ".xls", ".ods", ".pptx", ".epub")
_TAR_MAGIC_OFFSET = 257
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!\x1a")
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")


def identify_secret(path: Path, head: bytes) -> str | None:
    """A model can reproduce its training text, so it must not see keys or passwords."""
    is_secret = _SECRET_NAME_REGEX.fullmatch(reading.get_uncompressed_name(path).name) or _PRIVATE_KEY_REGEX.search(
        head
    )
    return "may contain secrets" if is_secret else None


def identify_container(path: Path, head: bytes) -> str | None:
    """Returns what a file of a known binary format is, and how to get its text."""
    if reading.get_uncompressed_name(path).suffix.lower() in _WORD_PROCESSOR_SUFFIXES or head.startswith(b"%PDF-"):
        return "a formatted document; save it as plain text or CSV"
    if head.startswith(_ARCHIVE_SIGNATURES) or head.startswith((b"ustar\0", b"ustar  \0"), _TAR_MAGIC_OFFSET):
        return "an archive; extract it"
    return "an image" if head.startswith(_IMAGE_SIGNATURES) else None


def identify_binary(path: Path, head: bytes, encoding: str) -> str | None:
    container = identify_container(path, head)
    if container or path.suffix.lower() == ".parquet":
        return container
    # UTF-16 and UTF-32 text has NUL bytes too. If `encoding` does not match, decoding raises UsageError.
    has_byte_order_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    is_wide_text = has_byte_order_mark or re.search("16|32", encoding)
    return "binary" if b"\0" in head and not is_wide_text else None
