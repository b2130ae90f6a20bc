"""Reads text from plain lines, or from one field of JSON, CSV or Parquet records."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tf_ptb.config import DEFAULT_ENCODING, DEFAULT_FIELD
from tf_ptb.errors import UsageError
from tf_ptb.text.io import file_types, reading

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
# NUL stands for no delimiter. It is first so that it takes precedence in a tie: in a single column, commas are text.
_DELIMITERS = "\0,;\t|"
# A spreadsheet may have a title and notes above its header.
_MAX_HEADER_LINE = 20
_QUOTED_CELL_REGEX = re.compile('"(?:[^"]|"")*+"')
# Limits on the field names that an error message lists.
_MAX_LISTED_FIELDS = 30
_MAX_LISTED_FIELD_LENGTH = 40
# A JSON array is parsed in memory.
_MAX_JSON_DOCUMENT_CHARACTERS = 500_000_000
_PARQUET_BATCH_ROWS = 4096
KALDI_TRANSCRIPT_NAME = "text"
_UTTERANCE_ID_REGEX = re.compile(r"(?=\S*\d{3})(?!\d{4}-\d\d-\d\d\b)[A-Za-z\d]+(?:[-_][A-Za-z\d]+)+(?=[ \t]+\S)")
_UTTERANCE_ID_SAMPLE_LINES = 20


class ReadOptions(NamedTuple):
    encoding: str = DEFAULT_ENCODING
    text_field: str | None = None  # None detects the format, and an empty string reads plain lines.
    utterance_ids: bool = False
    is_legacy: bool = False  # Read the corpus of a run in format 5 or earlier as that run did.
    is_text_optional: bool = False  # The caller reads a JSON or Parquet record's fields, and ignores its text.


class Record(NamedTuple):
    line_number: int  # 1-based number of the record's first line.
    text: str
    fields: dict[str, Any] | None = None  # All fields of a JSON or CSV record; None for a plain line.


class _Header(NamedTuple):
    line_number: int
    columns: list[str]
    delimiter: str
    skip_initial_space: bool  # Whether a space follows each delimiter, as in manually written CSV.


def read_records(path: str | os.PathLike[str], options: ReadOptions) -> Iterator[Record]:
    """Returns an iterator over a file's records. Each line of plain text is one."""
    lines, records = _open_lines_and_records(path, options)
    return itertools.starmap(Record, enumerate(lines, 1)) if records is None else records


def read_text(path: str | os.PathLike[str], options: ReadOptions) -> Iterator[str]:
    """Returns an iterator over a file's text lines, without leading and trailing blank lines."""
    lines, records = _open_lines_and_records(path, options)
    if records is not None:
        lines = _join_records(records, marks_boundaries=not options.is_legacy)
    return reading.trim_blank_ends(lines)


def is_kaldi_directory(directory: Path) -> bool:
    has_metadata = any((directory / name).is_file() for name in ("wav.scp", "utt2spk"))
    return has_metadata and (directory / KALDI_TRANSCRIPT_NAME).is_file()


def is_json_metadata(path: Path, options: ReadOptions) -> bool:
    """Returns whether `path` is a valid .json document in which no record has the text field."""
    if reading.get_uncompressed_name(path).suffix.lower() != ".json" or options.text_field == "":
        return False
    try:
        # A document that is too long to be metadata is cut off, and so fails to parse.
        document = json.loads(reading.read_head(path))
    except ValueError, RecursionError:
        return False
    items = document if isinstance(document, list) else [document]
    return not any(isinstance(item, dict) and (options.text_field or DEFAULT_FIELD) in item for item in items)


def describe_utterance_ids(lines: Sequence[str]) -> str | None:
    """Returns a warning if each of the first `lines` starts with a distinct Kaldi-style utterance id."""
    sample = lines[:_UTTERANCE_ID_SAMPLE_LINES]
    if len(sample) < 2 or not all(map(_UTTERANCE_ID_REGEX.match, sample)):
        return None
    ids = [line.split(maxsplit=1)[0] for line in sample]
    if len(set(ids)) < len(ids):
        return None
    return f"The lines seem to start with utterance ids, such as {ids[0]!r}. To exclude those, pass --utterance_ids."


def _join_records(records: Iterable[Record], marks_boundaries: bool) -> Iterator[str]:
    """Yields the lines of `records`. With `marks_boundaries`, blank lines enclose each multi-line record."""
    previous_line_count = 0
    for record in records:
        if reading.is_blank(record.text):
            continue
        lines = list(reading.split_lines(record.text.rstrip("\r\n")))
        if marks_boundaries and max(previous_line_count, len(lines)) > 1:
            yield ""
        yield from lines
        previous_line_count = len(lines)


def _open_lines_and_records(
    path: str | os.PathLike[str], options: ReadOptions
) -> tuple[Iterator[str], Iterator[Record] | None]:
    """Detects a file's format, and returns its lines and its records (None for plain text).

    Both iterators read the same stream, so consume only one.
    """
    source_name = reading.describe_path(path)
    suffix = reading.get_uncompressed_name(path).suffix.lower()
    field = options.text_field
    has_utterance_ids = options.utterance_ids
    # Peeking would consume a pipe.
    if path != reading.STANDARD_INPUT and Path(path).is_file() and not options.is_legacy:
        path = Path(path)
        if suffix == ".parquet":
            return iter(()), _parse_parquet_records(path, options)
        if container := file_types.identify_container(path, reading.read_head(path)):
            raise UsageError(f"{source_name} is not a text file: it is {container}.")
        has_utterance_ids |= path.name == KALDI_TRANSCRIPT_NAME and is_kaldi_directory(path.parent)
    lines = reading.read_lines(path, options.encoding)
    if has_utterance_ids:
        return lines, _parse_transcript_records(lines)
    first_line = ""
    blank_count = 0
    for first_line in lines:
        if not reading.is_blank(first_line):
            break
        blank_count += 1
    lines = itertools.chain(itertools.repeat("", blank_count), [first_line], lines)
    if field == "" or reading.is_blank(first_line):
        return lines, None
    first_object = _parse_json_object(first_line)
    if suffix in _JSON_SUFFIXES and first_object is None and (suffix == ".json" or first_line.lstrip().startswith("[")):
        return lines, _parse_json_document(lines, source_name, options)
    if suffix in _JSON_SUFFIXES or (first_object and (field or DEFAULT_FIELD in first_object)):
        return lines, _parse_json_records(lines, source_name, options)
    if field or suffix in _CSV_SUFFIXES:
        return lines, _parse_csv_records(lines, source_name, field or DEFAULT_FIELD, options.is_legacy)
    return lines, None


def _parse_transcript_records(lines: Iterable[str]) -> Iterator[Record]:
    for line_number, line in enumerate(lines, 1):
        if not reading.is_blank(line):
            utterance_id, *text = line.split(maxsplit=1)
            yield Record(line_number, "".join(text), {"id": utterance_id})


def _parse_parquet_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError(
            f'Reading {path} requires pyarrow. Run `pip install ".[parquet]"` in the repository root.'
        ) from None
    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for row_number, row in enumerate(rows, 1):
                yield _create_record(row, options, row_number, f"{path}, row {row_number:,}")
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}") from None


def _parse_json_document(lines: Iterable[str], source_name: str, options: ReadOptions) -> Iterator[Record]:
    """Yields the items of a JSON array, which are objects or strings, or the one object of a document."""
    document = io.StringIO()
    for line in lines:
        document.write(line + "\n")
        if document.tell() > _MAX_JSON_DOCUMENT_CHARACTERS:
            raise UsageError(
                f"{source_name} is a JSON document of over {_MAX_JSON_DOCUMENT_CHARACTERS:,} characters, the maximum. "
                "Convert it to JSON Lines."
            )
    try:
        items = json.loads(document.getvalue())
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{source_name} is not valid JSON ({error}). To read it as plain text, pass --text_field=."
        ) from None
    for item_number, item in enumerate(items if isinstance(items, list) else [items], 1):
        location = f"{source_name}, item {item_number:,}"
        if not isinstance(item, dict | str):
            raise UsageError(f"{location}, must be an object or a string, not {type(item).__name__}.")
        fields = {options.text_field or DEFAULT_FIELD: item} if isinstance(item, str) else item
        yield _create_record(fields, options, item_number, location)


def _create_record(fields: dict[str, Any], options: ReadOptions, number: int, location: str) -> Record:
    field = options.text_field or DEFAULT_FIELD
    if options.is_text_optional:
        return Record(number, "", fields)
    if field not in fields:
        raise _build_missing_field_error(location, field, fields)
    if not isinstance(fields[field], str | None):
        raise UsageError(
            f"{location}: the field {field!r} is not a string (got {type(fields[field]).__name__}). "
            "Select another field with --text_field."
        )
    return Record(number, fields[field] or "", fields)


def _parse_json_object(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.lstrip().startswith("{") else None
    except ValueError, RecursionError:
        return None


def _parse_json_records(lines: Iterable[str], source_name: str, options: ReadOptions) -> Iterator[Record]:
    for line_number, line in enumerate(lines, 1):
        if reading.is_blank(line):
            continue
        fields = _parse_json_object(line)
        if fields is None:
            raise UsageError(
                f"{source_name}, line {line_number:,}, is not a JSON object, which JSON Lines requires on each line. "
                "Fix the line or, to read the file as plain text, pass --text_field= with no value."
            )
        yield _create_record(fields, options, line_number, f"{source_name}, line {line_number:,}")


def _parse_csv_records(lines: Iterator[str], source_name: str, field: str, is_legacy: bool) -> Iterator[Record]:
    csv.field_size_limit(reading.MAX_LINE_CHARACTERS)
    header = _find_header(lines, source_name, field, is_legacy)
    columns = header.columns
    min_cell_count = columns.index(field) + 1
    line_number = header.line_number + 1
    try:
        for cells, line_count in _parse_csv_rows(lines, header):
            if not all(map(reading.is_blank, cells)):
                if len(cells) < min_cell_count or any(map(str.strip, cells[len(columns) :])):
                    raise csv.Error(f"it has {len(cells)} cells, but the header has {len(columns)}")
                fields = dict(zip(columns, itertools.chain(cells, itertools.repeat("")), strict=False))
                yield Record(line_number, fields[field], fields)
            line_number += line_count
    except csv.Error as error:
        raise UsageError(
            f"{source_name}, line {line_number:,}, is not a valid row ({error}). If a cell contains the delimiter "
            'or a quote, enclose it in double quotes and escape each " as "".'
        ) from None


def _parse_csv_rows(lines: Iterator[str], header: _Header) -> Iterator[tuple[list[str], int]]:
    """Yields each row's cells and the number of lines that the row spans."""
    line_pairs = itertools.pairwise(itertools.chain(lines, [None]))
    for line, next_line in line_pairs:
        assert line is not None
        if header.delimiter == "\t":
            cells = line.split("\t")
            if _has_literal_quotes(cells, next_line, len(header.columns)):
                yield cells, 1
                continue
        remaining_lines = (f"{text}\n" for text, _ in itertools.chain([(line, None)], line_pairs))
        reader = csv.reader(
            remaining_lines, delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, strict=True
        )
        cells = next(reader)
        yield cells, reader.line_num


def _has_literal_quotes(cells: list[str], next_line: str | None, column_count: int) -> bool:
    """Returns whether the quotes in a TSV row are text rather than CSV quoting.

    Spreadsheets quote TSV cells, but most other programs do not.
    """
    has_malformed_quoting = any(cell.startswith('"') and not _QUOTED_CELL_REGEX.fullmatch(cell) for cell in cells)
    continues_on_next_line = (
        next_line is not None
        and next_line.count("\t") != column_count - 1
        and _QUOTED_CELL_REGEX.fullmatch(cells[-1] + '"')
    )
    return len(cells) == column_count and has_malformed_quoting and not continues_on_next_line


def _find_header(lines: Iterator[str], source_name: str, field: str, is_legacy: bool) -> _Header:
    """Consumes `lines` through the first line that has a cell named `field`, and returns it as the header."""
    # The most likely header, for the error message: the first row with several cells, or else the first with one.
    candidate_line_number = 1
    candidate_columns: list[str] = []
    # The first row since the last blank line that fills each number of columns, by delimiter.
    full_rows: dict[tuple[str, int], tuple[int, list[str]]] = {}
    for line_number, line in enumerate(itertools.islice(lines, _MAX_HEADER_LINE), 1):
        cells_by_delimiter = {delimiter: _split_header_line(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in sorted(cells_by_delimiter.items(), key=lambda item: -len(item[1])):
            field_indices = [index for index, cell in enumerate(cells) if cell.casefold() == field.casefold()]
            if len(field_indices) > 1:
                raise UsageError(
                    f"{source_name}, line {line_number:,}, has {len(field_indices)} columns named {field!r}, "
                    "expected 1. Rename the duplicates."
                )
            if field_indices and (delimiter, len(cells)) in full_rows and not is_legacy:
                # An earlier row of the same width is the header, so this cell is data that happens to equal `field`.
                header_line_number, columns = full_rows[delimiter, len(cells)]
                raise _build_missing_field_error(f"{source_name}, line {header_line_number:,}", field, columns)
            if field_indices:
                cells[field_indices[0]] = field
                skip_initial_space = delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
                return _Header(line_number, _make_unique_column_names(cells), delimiter, skip_initial_space)
            nonempty_cells = [cell for cell in cells if cell]
            if not nonempty_cells:
                full_rows.clear()
            elif len(cells) > 1 and all(cells[1:]):  # pandas leaves the name of its index column empty.
                full_rows.setdefault((delimiter, len(cells)), (line_number, nonempty_cells))
            if len(candidate_columns) <= 1 and len(nonempty_cells) > len(candidate_columns):
                candidate_line_number = line_number
                candidate_columns = nonempty_cells
    raise _build_missing_field_error(f"{source_name}, line {candidate_line_number:,}", field, candidate_columns)


def _split_header_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _make_unique_column_names(cells: list[str]) -> list[str]:
    """Replaces each empty or duplicate name with `column_N`, where N is the 1-based column number."""
    return [cell if cell and cell not in cells[:index] else f"column_{index + 1}" for index, cell in enumerate(cells)]


def _build_missing_field_error(location: str, field: str, available_fields: Iterable[str]) -> UsageError:
    field_list = ", ".join(
        repr(name[:_MAX_LISTED_FIELD_LENGTH]) for name in itertools.islice(available_fields, _MAX_LISTED_FIELDS)
    )
    alternatives = f", only {field_list}. Select the text field with --text_field" if field_list else ""
    return UsageError(f"{location}, has no field {field!r}{alternatives}.")
