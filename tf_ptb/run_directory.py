"""The files of a run directory."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tf_ptb
from tf_ptb.config import Config, field_specs
from tf_ptb.errors import UsageError
from tf_ptb.stored_formats import CORPUS_VERSION, FORMAT_VERSION, migrate_metadata
from tf_ptb.utils import atomic, paths

_LOCK_NAME = ".lock"
_STEP_DIGITS = 10


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The contents of config.json."""

    config: Config  # Fully resolved.
    checksums: dict[str, str]  # Of the token ids, by split.
    overrides: dict[str, Any]  # The user's flags, accumulated over all resumes.
    corpus_version: int = CORPUS_VERSION
    extra_symbols: tuple[str, ...] | None = ()  # See Vocabulary.


@dataclasses.dataclass(frozen=True)
class Results:
    """The return value of `fit`. The metrics are those of the weights with the best validation loss."""

    valid_perplexity: float
    test_perplexity: float
    valid_bits_per_byte: float
    test_bits_per_byte: float
    words_per_second: float
    seconds: float
    save_path: str


class RunDirectory:
    """The paths in a run directory, and the reading and writing of its JSON files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = paths.to_local_path(path)
        self.config = self.path / "config.json"
        self.vocab = self.path / "vocab.txt"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.keras_model = self.path / "model.keras"
        self.graphs = self.path / "graphs"
        self.saved_model = self.path / "saved_model"

    @classmethod
    def create_unique(cls, preset: str) -> RunDirectory:
        """Creates a directory under runs/, named for `preset` and the current time."""
        stem = f"{preset}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            run_directory = cls(Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
            run_directory.path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                run_directory.path.mkdir()
                break
        return run_directory

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory for one trainer. It must be new, empty or an existing run."""
        import filelock  # Slow to import, and only training needs it.

        if self.config.exists():
            self.read_metadata()
        elif self.path.is_file() or atomic.list_entry_names(self.path) - {_LOCK_NAME}:
            raise UsageError(f"--save_path={self.path} contains other files. Choose a new or empty directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK_NAME).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(
                f"--save_path={self.path} is in use by another trainer. Stop it, or choose another directory."
            ) from None
        with lock:
            for directory in (self.path, self.checkpoints, self.graphs, self.tensorboard):
                atomic.remove_temp_files(directory)
            yield

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:0{_STEP_DIGITS}d}.npz"

    def list_checkpoints(self) -> list[Path]:
        """Returns the checkpoint paths, newest first. Files with other names belong to the user."""
        return sorted(self.checkpoints.glob(f"step-{'[0-9]' * _STEP_DIGITS}.npz"), reverse=True)

    def read_metadata(self) -> RunMetadata:
        if not self.config.is_file():
            raise UsageError(
                f"{self.path} is not a run directory: it has no config.json. Pass the --save_path of a training run."
            )
        try:
            stored = json.loads(self.config.read_bytes())
            version = stored["format_version"]
            if version in range(1, FORMAT_VERSION + 1):
                stored = migrate_metadata(stored)
                return RunMetadata(
                    config=Config(**stored["settings"]),
                    checksums=dict(stored["checksums"]),
                    overrides=Config(**stored["given"]).overrides,
                    corpus_version=int(stored["corpus_version"]),
                    extra_symbols=None if stored["extra_symbols"] is None else tuple(map(str, stored["extra_symbols"])),
                )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{self.config} is corrupt or was not written by tf_ptb ({error!r}). "
                "Restore it, or use another directory."
            ) from None
        raise UsageError(
            f"{self.path} has format version {version}, and this tf_ptb reads up to {FORMAT_VERSION}. Upgrade tf_ptb."
        )

    def write_metadata(self, metadata: RunMetadata) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "tf_ptb_version": tf_ptb.__version__,
            "settings": field_specs.to_dict(metadata.config),
            "given": metadata.overrides,
            "checksums": metadata.checksums,
            "corpus_version": metadata.corpus_version,
            "extra_symbols": metadata.extra_symbols,
        }
        _write_json(self.config, stored)

    def read_training_seconds(self) -> float:
        """Returns the total duration of the finished epochs."""
        try:
            return sum(float(json.loads(line)["seconds"]) for line in self.metrics.read_bytes().splitlines())
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.metrics} is missing or corrupt ({error!r}). Resume the run to rewrite it."
            ) from None

    def write_metrics(self, epochs: Iterable[dict[str, float]]) -> None:
        atomic.write_text(self.metrics, "".join(json.dumps(epoch) + "\n" for epoch in epochs))

    def write_results(self, results: Results) -> None:
        stored = dataclasses.asdict(results)
        del stored["save_path"]
        _write_json(self.results, stored)


def _write_json(path: Path, value: Any) -> None:
    atomic.write_text(path, json.dumps(value, indent=2) + "\n")
