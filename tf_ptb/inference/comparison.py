"""Evaluates several runs on the same text."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_ptb.config import field_specs
from tf_ptb.errors import InputWarning, UsageError
from tf_ptb.inference.loading import load_model
from tf_ptb.run_directory import RunDirectory, RunMetadata
from tf_ptb.text.corpus import load_corpus
from tf_ptb.text.io import files, reading
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.utils import paths

_UNLISTED_SETTINGS = {"save_path", "schedule_history", "checkpoint_seconds", "test_each_epoch"}


class RunSummary(NamedTuple):
    run: str
    bits_per_byte: float
    size_bytes: int  # Of model.keras.
    training_seconds: float  # Of its finished epochs, with their validation.
    settings: dict[str, Any]  # Those that differ among the runs.


def compare_runs(runs: Sequence[str], data_path: str | None, options: ReadOptions) -> list[RunSummary]:
    """Returns the runs, best first, by bits per byte on `data_path` or else on their common test split."""
    metadata = {run: RunDirectory(run).read_metadata() for run in runs}
    if data_path is None:
        _require_same_test_text(metadata)
    elif data_path == reading.STANDARD_INPUT:
        raise UsageError("--data_path=- is not allowed: each run reads the text, so it must be a file.")
    if len({(item.config.text_normalization, item.config.tokenizer == "ptb") for item in metadata.values()}) > 1:
        warnings.warn(
            "Some of the runs discard case and punctuation (--text_normalization=speech or --tokenizer=ptb), so "
            "their bits per byte are comparable with the others' only if the text has neither.",
            InputWarning,
            stacklevel=1,
        )
    settings = {run: field_specs.to_dict(item.config) for run, item in metadata.items()}
    differing_names = [
        name
        for name in settings[runs[0]]
        if name not in _UNLISTED_SETTINGS and len({values[name] for values in settings.values()}) > 1
    ]
    summaries = []
    for run in metadata:
        model = load_model(run)
        if data_path is not None and paths.to_absolute_path(data_path) == model.config.data_path:
            warnings.warn(f"{run} was trained on {data_path}, so its metric is optimistic.", InputWarning, stacklevel=1)
        if data_path is None:
            evaluation = model.evaluate()
        else:
            evaluation = model.evaluate(files.read_text(data_path, options), name=data_path)
        summaries.append(
            RunSummary(
                run,
                evaluation.bits_per_byte,
                RunDirectory(run).keras_model.stat().st_size,
                RunDirectory(run).read_training_seconds(),
                {name: settings[run][name] for name in differing_names},
            )
        )
    return sorted(summaries, key=lambda summary: summary.bits_per_byte)


def _require_same_test_text(metadata: dict[str, RunMetadata]) -> None:
    runs_by_checksum: dict[str, str] = {}
    for run, item in metadata.items():
        try:
            corpus = load_corpus(item.config, Vocabulary.read(RunDirectory(run).vocab), version=item.corpus_version)
        except UsageError as error:
            raise UsageError(f"Cannot read the test split of {run}. Pass --data_path=FILE. ({error})") from None
        # A split that was cut after tokenizing has no text of its own.
        runs_by_checksum.setdefault(corpus.text_stats["test"].text_sha256 or corpus.checksums["test"], run)
    if len(runs_by_checksum) > 1:
        first_run, second_run, *_ = runs_by_checksum.values()
        raise UsageError(
            f"{first_run} and {second_run} have different test splits, so their metrics are not comparable. "
            "Pass --data_path=FILE, with text that none of the runs was trained on."
        )
