"""Reads the records or lines of several files, of a path that stands for several, or of standard input."""

import codecs
import os
import warnings
from collections.abc import Iterator, Sequence

from tf_ptb.errors import InputWarning, UsageError
from tf_ptb.text.io import reading, records, selection
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.utils import paths

type Source = str | os.PathLike[str]


def read_records(path: Source, options: ReadOptions) -> Iterator[records.Record]:
    """Yields the records of a file, a directory, a glob pattern or standard input."""
    files = _list_inputs(path, options)
    _check_encodings_agree(files, options)
    for file in files:
        yield from records.read_records(file, options)


def read_text(path: Source, options: ReadOptions) -> Iterator[str]:
    """Yields the text lines of a file, a directory, a glob pattern or standard input."""
    return read_joined_lines(_list_inputs(path, options), options)


def read_joined_lines(files: Sequence[Source], options: ReadOptions) -> Iterator[str]:
    _check_encodings_agree(files, options)
    for file in files:
        yield from records.read_text(file, options)


def _list_inputs(path: Source, options: ReadOptions) -> Sequence[Source]:
    if path == reading.STANDARD_INPUT:
        return [path]
    selected = selection.select_input_files(paths.to_local_path(path), options)
    for line in selected.describe_skipped():
        warnings.warn(f"Skipped in {path}: {line}.", InputWarning, stacklevel=1)
    return selected.files[selection.UNSPLIT]


def _check_encodings_agree(files: Sequence[Source], options: ReadOptions) -> None:
    """Rejects a mix of encodings, since any one --encoding would garble some of the files."""
    if len(files) > 1 and not options.is_legacy:
        heads = {file: reading.read_head(file) for file in files if not str(file).lower().endswith(".parquet")}
        is_utf8 = {file: _is_utf8_prefix(head) for file, head in heads.items() if not head.isascii()}
        if len(set(is_utf8.values())) > 1:
            examples = {value: file for file, value in is_utf8.items()}
            raise UsageError(
                f"The files have different encodings: {examples[True]} is UTF-8, and {examples[False]} is not. "
                "Convert them all to UTF-8; --encoding applies to every file."
            )


def _is_utf8_prefix(data: bytes) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True
