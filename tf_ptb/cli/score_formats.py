"""Output formats of `score`: JSON Lines, TSV and ANSI-colored text.

Each format escapes the input text, so that it cannot act as a line break, a spreadsheet formula or a terminal escape.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from tf_ptb.inference.results import Score, Word, get_surprisal_color
from tf_ptb.utils.terminal import CONTROL_CHARACTERS

# JSON allows these in a string, but many line-based parsers split at them, and UTF-8 cannot encode surrogates.
_UNSAFE_JSON_CHARACTERS = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_REPLACEMENT_CHARACTER = "\ufffd"
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-]\d*\.?\d+(?:[eE][+-]?\d+)?")

# Parameters of the ANSI Select Graphic Rendition (SGR) escape sequence.
_SGR_RESET = "0"
_SGR_UNDERLINE = "4"
_SGR_BLACK_FOREGROUND = "30"
_SGR_RGB_BACKGROUND = "48;2"


def format_json(score: Score, input_fields: dict[str, Any]) -> str:
    """Formats `score` and the fields of its input record as one line of JSON."""
    record = _build_record(score, input_fields)
    if score.words is not None:
        record["words"] = [word._asdict() for word in score.words]
    return encode_json_line(record)


def encode_json_line(record: dict[str, Any]) -> str:
    line = json.dumps(record, ensure_ascii=False, default=str)
    return _UNSAFE_JSON_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def format_color(score: Score, input_fields: dict[str, Any]) -> str:
    """Colors each word by its surprisal, and underlines out-of-vocabulary words. `input_fields` is unused."""
    colored_text = "".join(_colorize_span(text, word) for text, word in score.split_text())
    return f"{colored_text}\t{score.bits_per_byte:.2f} bits per byte"


class TsvFormatter:
    """Formats scores as TSV: one row per line, or per word if the scores have words.

    The first row determines the columns.
    """

    def __init__(self) -> None:
        self._columns: list[str] = []
        self._omitted_fields: set[str] = set()

    def format_rows(self, score: Score, input_fields: dict[str, Any]) -> str:
        """Formats the rows of `score`, with a header before the first row of the output."""
        lines = []
        for row in _build_rows(score, input_fields):
            if not self._columns:
                self._columns = list(row)
                lines.append("\t".join(name if name.isidentifier() else _format_cell(name) for name in row))
            for name in row.keys() - self._columns - self._omitted_fields:
                self._omitted_fields.add(name)
                print(
                    f"The field {name!r} is not in the first record, so the TSV omits it. --format=json includes it.",
                    file=sys.stderr,
                )
            lines.append("\t".join(_format_cell(row.get(name)) for name in self._columns))
        return "\n".join(lines)


def _colorize_span(text: str, word: Word | None) -> str:
    """Wraps the text of `word` in ANSI colors. `word` is None for the text between words, which gets no color."""
    text = CONTROL_CHARACTERS.sub(_REPLACEMENT_CHARACTER, text)
    if word is None:
        return text
    red, green, blue = get_surprisal_color(word)
    style = f"{_SGR_BLACK_FOREGROUND};{_SGR_RGB_BACKGROUND};{red};{green};{blue}"
    if word.unknown:
        style = f"{_SGR_UNDERLINE};{style}"
    return f"\x1b[{style}m{text}\x1b[{_SGR_RESET}m"


def _build_rows(score: Score, input_fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if score.words is None:
        yield _build_record(score, input_fields)
        return
    # Per-word rows do not repeat the text of the whole line.
    extra_fields = {name: value for name, value in input_fields.items() if name != "text" or value != score.text}
    for word in score.words:
        yield _merge_input_fields({"line": score.line, **word._asdict()}, extra_fields)


def _build_record(score: Score, input_fields: dict[str, Any]) -> dict[str, Any]:
    score_fields = {name: value for name, value in vars(score).items() if value is not None}
    return _merge_input_fields(score_fields, input_fields)


def _merge_input_fields(record: dict[str, Any], input_fields: dict[str, Any]) -> dict[str, Any]:
    """Adds `input_fields` to `record` and returns it.

    An input field whose name collides, such as an ASR system's `log_prob`, gets the prefix `input_`.
    """
    for name, value in input_fields.items():
        if name == "text" and record.get(name) == value:
            continue
        output_name = name
        while output_name in record:
            output_name = f"input_{output_name}"
        record[output_name] = value
    return record


def _format_cell(value: Any) -> str:
    """Formats a TSV cell. Text is quoted, and prefixed with ' if a spreadsheet would evaluate it as a formula."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return str(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = CONTROL_CHARACTERS.sub(_REPLACEMENT_CHARACTER, text)
    if _FORMULA_PREFIX.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = f"'{text}"
    escaped_text = text.replace('"', '""')
    return f'"{escaped_text}"'
