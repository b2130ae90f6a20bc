"""Streams lines from plain or compressed files and groups them into blocks. Does not import TensorFlow."""

import bz2
import contextlib
import functools
import gzip
import hashlib
import io
import itertools
import lzma
import os
import queue
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tf_ptb.errors import UsageError

MAX_LINE_CHARACTERS = 100_000_000
STANDARD_INPUT = "-"
_STDIN_DESCRIPTOR = 0
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_COMPRESSED_SUFFIXES = (*_OPENERS, ".zst")
# `zstd --long=31` uses a 2 GB window, and the default limit is 128 MB.
_ZSTD_MAX_WINDOW_LOG = 31
_HEAD_BYTES = 65_536
_BLOCK_CHARACTERS = 500_000
_BLOCK_LINES = 10_000
# Soft hyphen, zero-width space, word joiner and byte-order mark.
INVISIBLE = "\u00ad\u200b\u2060\ufeff"
_VISIBLE_REGEX = re.compile(rf"[^\s\x00-\x1f\x7f-\x9f{INVISIBLE}]")
# Matches NUL, or an undecodable byte that the `surrogateescape` error handler has mapped to U+DC00 + byte.
_INVALID_BYTE_REGEX = re.compile("[\0\udc80-\udcff]")


def describe_path(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def get_uncompressed_name(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    return Path(path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name)


def read_lines(path: str | os.PathLike[str], encoding: str) -> Iterator[str]:
    """Yields the lines of a file or of standard input, without line terminators."""
    source_name = describe_path(path)
    line_count = 0
    # Reading ahead on a pipe would block until later lines arrive.
    read_ahead_size = 0 if path == STANDARD_INPUT else min(_BLOCK_CHARACTERS, MAX_LINE_CHARACTERS)
    try:
        with open_binary(path) as stream:
            file = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            while text := file.read(read_ahead_size) + file.readline(MAX_LINE_CHARACTERS + 1):
                if match := _INVALID_BYTE_REGEX.search(text):
                    line_count += text.count("\n", 0, match.start())
                    invalid_byte = ord(match[0]) & 0xFF
                    raise UnicodeError(f"byte 0x{invalid_byte:02x}")
                lines = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\n").split("\n")
                if len(lines[-1]) > MAX_LINE_CHARACTERS:
                    location = f"{source_name}, line {line_count + len(lines):,}"
                    raise UsageError(
                        f"{location} is a line of over {MAX_LINE_CHARACTERS:,} characters, the maximum length. "
                        "Split it into shorter lines."
                    )
                yield from lines
                line_count += len(lines)
    except UnicodeError as error:
        raise UsageError(
            f"{source_name}, line {line_count + 1:,}, is not {encoding} text ({getattr(error, 'reason', error)}). "
            "Fix that line or, if the file has another encoding, specify it, as in --encoding=cp1252, gbk or utf-16."
        ) from None
    except LookupError:
        raise UsageError(f"--encoding={encoding} is not a known encoding. Try utf-8, cp1252, gbk or utf-16.") from None
    except CorruptStreamError as error:
        location = f"{source_name}, after line {line_count:,}" if line_count else source_name
        raise UsageError(f"Cannot read {location}: {error}.") from None


class CorruptStreamError(Exception):
    """A file cannot be opened, read or decompressed."""


@contextlib.contextmanager
def open_binary(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Opens standard input, or a file that is decompressed according to its suffix."""
    suffix = Path(path).suffix.lower()
    open_file = _OPENERS.get(suffix, open)
    error_types: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    if suffix == ".zst":
        try:
            from compression import zstd
        except ImportError:
            raise CorruptStreamError("this Python was built without Zstandard support; decompress the file") from None
        open_file = functools.partial(
            zstd.open, options={zstd.DecompressionParameter.window_log_max: _ZSTD_MAX_WINDOW_LOG}
        )
        error_types += (zstd.ZstdError,)
    try:
        is_stdin = path == STANDARD_INPUT
        with (
            open(_STDIN_DESCRIPTOR, "rb", closefd=False)
            if is_stdin
            else open_file(Path(path).expanduser(), "rb") as stream
        ):
            yield stream
    except error_types as error:
        raise CorruptStreamError(getattr(error, "strerror", None) or error) from None


def read_head(path: str | os.PathLike[str]) -> bytes:
    """Returns a file's first decompressed bytes, or none if it is unreadable, which reading it will report."""
    with contextlib.suppress(CorruptStreamError), open_binary(path) as stream:
        return stream.read(_HEAD_BYTES)
    return b""


def hash_content(path: Path) -> bytes:
    """Returns the SHA-256 of a file's decompressed bytes."""
    digest = hashlib.sha256()
    try:
        with open_binary(path) as stream:
            while block := stream.read(_HEAD_BYTES):
                digest.update(block)
    except CorruptStreamError as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    return digest.digest()


def split_lines(text: str | Iterable[str]) -> Iterable[str]:
    """Splits a string at its line terminators, or strips the terminator from each item of an iterable of lines."""
    if isinstance(text, str):
        return re.split(r"\r\n?|\n", text)
    if isinstance(text, bytes) or not isinstance(text, Iterable):
        raise UsageError(f"The text must be a string or an iterable of strings, not {type(text).__name__}.")
    return (line.removesuffix("\n").removesuffix("\r") for line in require_strings(text, "line"))


def require_strings(items: Iterable[Any], item_name: str) -> Iterator[str]:
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise UsageError(
                f"The {item_name} at index {index:,} must be a string, not {type(item).__name__}: {item!r:.40}."
            )
        yield item


def is_blank(line: str) -> bool:
    return not _VISIBLE_REGEX.search(line)


def trim_blank_ends(lines: Iterable[str]) -> Iterator[str]:
    """Drops leading and trailing blank lines, and yields interior blank lines as empty strings."""
    has_started = False
    pending_blank_count = 0
    for line in lines:
        if not _VISIBLE_REGEX.search(line):
            if has_started:
                pending_blank_count += 1
            continue
        if pending_blank_count:
            yield from itertools.repeat("", pending_blank_count)
        yield line
        has_started = True
        pending_blank_count = 0


def group_into_blocks[Item](items: Iterable[Item], get_size: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """Groups `items` into blocks that amortize per-call overhead and bound memory use.

    `get_size` returns an item's length in characters.
    """
    block: list[Item] = []
    character_count = 0
    for item in items:
        block.append(item)
        character_count += get_size(item)
        if character_count >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_LINES:
            yield block
            block = []
            character_count = 0
    if block:
        yield block


def group_available_items[Item](items: Iterable[Item], get_size: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """Groups `items` like `group_into_blocks`, but yields a partial block instead of waiting for more input.

    An interactive client may wait for one item's response before it sends the next.
    """
    # None is the end-of-input sentinel.
    item_queue: queue.Queue[Item | Exception | None] = queue.Queue(_BLOCK_LINES)
    is_exhausted = False

    def enqueue_items() -> None:
        try:
            for item in items:
                item_queue.put(item)
            item_queue.put(None)
        except Exception as error:
            item_queue.put(error)

    def drain_queue() -> Iterator[Item]:
        nonlocal is_exhausted
        while (item := item_queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            if item_queue.empty():
                return
        is_exhausted = True

    threading.Thread(target=enqueue_items, daemon=True).start()
    while not is_exhausted:
        yield from group_into_blocks(drain_queue(), get_size)
