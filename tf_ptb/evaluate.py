"""python -m tf_ptb.evaluate"""

import dataclasses

import tf_ptb
from tf_ptb.cli import runner, score_formats
from tf_ptb.cli.command import Command
from tf_ptb.config import DEFAULT_ENCODING, EVALUATION_SPLIT
from tf_ptb.config.field_specs import FieldSpec
from tf_ptb.text.io import files, reading
from tf_ptb.text.io.records import ReadOptions

_ADAPT_HELP = "Use dynamic evaluation: update the weights on the text while scoring it. Slower; RUN is not modified."
FLAGS = runner.INPUT_FLAGS | {
    "split": (str, EVALUATION_SPLIT),
    "adapt": (bool, FieldSpec(_ADAPT_HELP, False)),
    "format": (str, runner.TEXT_OR_JSON),
}


def main(
    run: str,
    file: str | None = None,
    encoding: str = DEFAULT_ENCODING,
    text_field: str | None = None,
    utterance_ids: bool = False,
    split: str | None = None,
    adapt: bool = False,
    format: str = runner.TEXT_OR_JSON.default,
) -> None:
    """Prints the perplexity and bits per byte of FILE, or of the run's test split.

    A FILE of - is standard input.
    """
    runner.TEXT_OR_JSON.validate_value("format", format, str)
    model = tf_ptb.load(run)
    if file is None:
        metrics = model.evaluate(adapt=adapt, split=split)
    else:
        text = files.read_text(file, ReadOptions(encoding, text_field, utterance_ids))
        metrics = model.evaluate(text, adapt=adapt, split=split, name=reading.describe_path(file))
    if format == "json":
        print(score_formats.encode_json_line(dataclasses.asdict(metrics)))
        return
    prefix = "adapted_" if metrics.adapted else ""
    print(f"{prefix}perplexity {metrics.perplexity:.4f}")
    print(f"tokens {metrics.tokens}")
    print(f"unknown {metrics.unknown / metrics.tokens:.2%}")
    print(f"{prefix}bits_per_byte {metrics.bits_per_byte:.4f}")


COMMAND = Command("evaluate", "RUN [FILE]", main, FLAGS, "runs/book article.txt", "echo {text} | {program} {run} -")

if __name__ == "__main__":
    runner.run_command(COMMAND)
