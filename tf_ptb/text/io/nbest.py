"""Reads a recognizer's n-best lists: one list per record, or one hypothesis per record, grouped by id."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tf_ptb.config import DEFAULT_FIELD
from tf_ptb.errors import UsageError
from tf_ptb.text.io import files, reading
from tf_ptb.text.io.records import ReadOptions, Record


class NBestList(NamedTuple):
    utterance_id: str | int
    texts: list[str]
    scores: list[float]  # The recognizer's; higher is better.
    reference: str | None
    location: str  # The file and line, for errors.


def read_nbest_lists(path: str, encoding: str) -> Iterator[NBestList]:
    """Yields each utterance's list, in order."""
    seen_ids = set()
    for parts in _group_by_utterance(_read_records(path, encoding), reading.describe_path(path)):
        utterance_id = parts[0].utterance_id
        if utterance_id in seen_ids:
            raise UsageError(
                f"{parts[0].location}: the id {utterance_id!r} recurs. An utterance must be one record with hyps, "
                "or consecutive records with text."
            )
        seen_ids.add(utterance_id)
        yield NBestList(
            utterance_id,
            [text for part in parts for text in part.texts],
            [score for part in parts for score in part.scores],
            next((part.reference for part in parts if part.reference is not None), None),
            parts[0].location,
        )
    if not seen_ids:
        raise UsageError(f"{reading.describe_path(path)} has no n-best lists.")


def _group_by_utterance(records: Iterator[Record], source_name: str) -> Iterator[list[NBestList]]:
    """Yields a record with `hyps` at once, since a client on a pipe may wait for its result."""
    parts: list[NBestList] = []
    for record in records:
        fields = {name.lower(): value for name, value in (record.fields or {}).items()}
        if record.fields is None and reading.is_blank(record.text):
            continue
        part = _parse_record(fields, f"{source_name}, line {record.line_number:,}")
        if parts and part.utterance_id != parts[0].utterance_id:
            yield parts
            parts = []
        parts.append(part)
        if "hyps" in fields:
            yield parts
            parts = []
    if parts:
        yield parts


def _read_records(path: str, encoding: str) -> Iterator[Record]:
    try:
        yield from files.read_records(path, ReadOptions(encoding, DEFAULT_FIELD, is_text_optional=True))
    except UsageError as error:
        # The reader's last sentence may advise --text_field, which does not apply here.
        problem, _, advice = str(error).rpartition(". ")
        if "--text_field" not in advice:
            raise
        raise UsageError(f"{problem}. Expected records with id and hyps, or with id, text and score.") from None


def _parse_record(fields: dict[str, Any], location: str) -> NBestList:
    utterance_id = _get_field(fields, "id", (str, int), location)
    if utterance_id == "":
        raise UsageError(f"{location}: the field 'id' is empty. Each hypothesis needs its utterance's id.")
    # A list's empty reference is a silent utterance, but a row's is an empty cell.
    has_reference = fields.get("ref") is not None and (fields["ref"] != "" or "hyps" in fields)
    reference = _get_field(fields, "ref", (str,), location) if has_reference else None
    hypotheses = {location: fields}
    if "hyps" in fields or "text" not in fields:
        items = _get_field(fields, "hyps", (list,), location)
        if not items:
            raise UsageError(f"{location}: the field 'hyps' is an empty list, expected at least one hypothesis.")
        hypotheses = {f"{location}, hypothesis {number}": item for number, item in enumerate(items, 1)}
    return NBestList(
        utterance_id,
        [_get_field(item, "text", (str,), item_location) for item_location, item in hypotheses.items()],
        [_parse_score(item, item_location) for item_location, item in hypotheses.items()],
        reference,
        location,
    )


def _get_field(fields: Any, name: str, types: tuple[type, ...], location: str) -> Any:
    if not isinstance(fields, dict):
        raise UsageError(f"{location}, must be an object with 'text' and 'score', not {type(fields).__name__}.")
    if name not in fields:
        raise UsageError(f"{location}, has no field {name!r}; its fields are {list(fields)!r:.200}.")
    if type(fields[name]) not in types:
        expected = " or ".join(value_type.__name__ for value_type in types)
        raise UsageError(f"{location}: the field {name!r} must be of type {expected}, got {fields[name]!r:.40}.")
    return fields[name]


def _parse_score(fields: dict[str, Any], location: str) -> float:
    value = _get_field(fields, "score", (float, int, str), location)
    with contextlib.suppress(ValueError, OverflowError):
        if math.isfinite(score := float(value)):
            return score
    raise UsageError(f"{location}: the field 'score' must be a finite number, such as -7.25, got {value!r:.40}.")
