"""python -m tf_ptb.compare"""

from typing import Any

from tf_ptb.cli import runner, score_formats
from tf_ptb.cli.command import Command
from tf_ptb.config import DEFAULT_ENCODING
from tf_ptb.config.field_specs import FieldSpec
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.utils import terminal

_DATA_PATH_HELP = "The FILE to evaluate every run on. Default: their test split, which must be the same text."
FLAGS = {
    "data_path": (str, FieldSpec(_DATA_PATH_HELP, None)),
    "format": (str, runner.TEXT_OR_JSON),
} | runner.INPUT_FLAGS


def main(
    *runs: str,
    data_path: str | None = None,
    format: str = runner.TEXT_OR_JSON.default,
    encoding: str = DEFAULT_ENCODING,
    text_field: str | None = None,
    utterance_ids: bool = False,
) -> None:
    """Ranks runs by bits per byte on the same text.

    Pass run directories, such as runs/*. It also lists their sizes, their training times and the settings that differ.
    """
    runner.TEXT_OR_JSON.validate_value("format", format, str)
    from tf_ptb.inference.comparison import compare_runs

    summaries = compare_runs(runs, data_path, ReadOptions(encoding, text_field, utterance_ids))
    if format == "json":
        for summary in summaries:
            print(score_formats.encode_json_line(summary._asdict()))
        return
    # A column for each run keeps the table narrow, however many settings differ.
    rows: list[list[Any]] = [
        ["run", *(summary.run for summary in summaries)],
        ["bits per byte", *(f"{summary.bits_per_byte:.4f}" for summary in summaries)],
        ["model.keras MB", *(f"{summary.size_bytes / 1e6:,.1f}" for summary in summaries)],
        ["training seconds", *(f"{summary.training_seconds:,.0f}" for summary in summaries)],
        *([f"--{name}", *(summary.settings[name] for summary in summaries)] for name in summaries[0].settings),
    ]
    cells = [[terminal.escape_controls("-" if value in (None, "") else str(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


COMMAND = Command("compare", "RUN...", main, FLAGS, "runs/a runs/b runs/c")

if __name__ == "__main__":
    runner.run_command(COMMAND)
