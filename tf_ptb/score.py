"""python -m tf_ptb.score"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import tf_ptb
from tf_ptb.cli import runner, score_formats
from tf_ptb.cli.command import Command
from tf_ptb.config import DEFAULT_ENCODING
from tf_ptb.config.field_specs import FieldSpec
from tf_ptb.errors import UsageError
from tf_ptb.inference.results import Score
from tf_ptb.text.io import files, reading
from tf_ptb.text.io.records import ReadOptions, Record

_FORMAT_SPEC = FieldSpec(
    "The output format: JSON Lines, TSV, or text with each word colored by its surprisal.",
    "json",
    ("json", "tsv", "color"),
)
_SEPARATOR_HELP = "The text between a context and its line; empty joins them exactly. Default: a space if one is due."
FLAGS = runner.INPUT_FLAGS | {
    "context": (str, FieldSpec("The text to condition each line on. A record's 'context' field overrides it.", "")),
    "separator": (str, FieldSpec(_SEPARATOR_HELP, None)),
    "eos": (bool, FieldSpec("Include the end-of-line token in the score; --eos=false scores a prefix.", True)),
    "per_word": (bool, FieldSpec("Add the field words: each word's text, offsets and surprisal in bits.", False)),
    "per_token": (bool, FieldSpec("Add the fields token_log_probs and token_unknown.", False)),
    "format": (str, _FORMAT_SPEC),
}


def main(
    run: str,
    file: str = reading.STANDARD_INPUT,
    encoding: str = DEFAULT_ENCODING,
    text_field: str | None = None,
    utterance_ids: bool = False,
    context: str = "",
    separator: str | None = None,
    eos: bool = True,
    per_word: bool = False,
    per_token: bool = False,
    format: str = _FORMAT_SPEC.default,
) -> None:
    """Scores each non-blank line, or each record, of FILE or standard input."""
    formatters: dict[str, Callable[[Score, dict[str, Any]], str]] = {
        "json": score_formats.format_json,
        "tsv": score_formats.TsvFormatter().format_rows,
        "color": score_formats.format_color,
    }
    format_score = formatters[_FORMAT_SPEC.validate_value("format", format, str)]
    if per_token and format != "json":
        raise UsageError(f"--per_token requires --format=json, got --format={format}. Use --per_word with this format.")
    include_words = per_word or format == "color"

    model = tf_ptb.load(run)
    default_context_state = model.start(context)
    records = files.read_records(file, ReadOptions(encoding, text_field, utterance_ids))
    records = (record for record in records if record.fields or not reading.is_blank(record.text))
    group_records = reading.group_available_items if file == reading.STANDARD_INPUT else reading.group_into_blocks
    for block in group_records(records, lambda record: len(record.text) + len(_get_record_context(record, file))):
        contexts = [_get_record_context(record, file) or default_context_state for record in block]
        texts = [record.text for record in block]
        scores = model.score(texts, contexts, eos, include_words, per_token=per_token, separator=separator)
        for score, record in zip(scores, block, strict=True):
            output = format_score(dataclasses.replace(score, line=record.line_number), record.fields or {})
            if output:
                print(output)
        sys.stdout.flush()


def _get_record_context(record: Record, file: str) -> str:
    """Returns the record's `context` field, matched case-insensitively, or "" if it is missing or null."""
    fields = record.fields or {}
    context = next((value for name, value in fields.items() if name.lower() == "context"), None)
    if not isinstance(context, str | None):
        raise UsageError(
            f"{reading.describe_path(file)}, line {record.line_number:,}: "
            f"the field 'context' is not a string (got {type(context).__name__})."
        )
    return context or ""


COMMAND = Command(
    "score", "RUN [FILE]", main, FLAGS, "runs/book sentences.txt --per_word", "echo {text} | {program} {run}"
)

if __name__ == "__main__":
    runner.run_command(COMMAND)
