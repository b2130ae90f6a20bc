"""Checkpoints: the full training state in one .npz file, written atomically."""

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ptb.errors import UsageError
from tf_ptb.model import LanguageModel
from tf_ptb.run_directory import RunDirectory
from tf_ptb.utils import atomic

_MAX_CHECKPOINTS = 2


@dataclasses.dataclass
class TrainingProgress:
    """The counters and metrics of a run. The field names are stored as keys in checkpoints.

    The learning rate, the data offset and the dropout masks are all derived from `step`.
    """

    step: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0
    epoch_start_seconds: float = 0.0
    epoch_training_seconds: float = 0.0
    epoch_loss: float = 0.0  # The sum of the step losses in the current epoch.
    best_perplexity: float | None = None  # On validation, excluding the OOV spelling cost, which is constant.
    epochs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    event_file_sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, text: str) -> TrainingProgress:
        """Parses and validates a checkpoint's metadata."""
        progress = cls(**json.loads(text))
        progress._validate_fields()
        return progress

    def _validate_fields(self) -> None:
        if not isinstance(self.epochs, list):
            raise ValueError(f"epochs={self.epochs!r} must be a list")

        counters: dict[str, object] = {"step": self.step}
        counters |= {f"event_file_sizes[{name!r}]": size for name, size in self.event_file_sizes.items()}
        counters |= {f"epochs[{index}].step": epoch["step"] for index, epoch in enumerate(self.epochs)}
        for name, value in counters.items():
            if type(value) is not int or value < 0:
                raise ValueError(f"{name}={value!r} must be a non-negative integer")

        float_fields = {name: value for name, value in vars(self).items() if name.endswith(("seconds", "loss"))}
        if self.epochs or self.best_perplexity is not None:
            float_fields["best_perplexity"] = self.best_perplexity
        for name, value in float_fields.items():
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"{name}={value!r} must be a finite number")

        if self.step <= 0 or self.training_seconds <= 0:
            raise ValueError(f"step={self.step} and training_seconds={self.training_seconds} must be positive")


class CheckpointManager:
    """Saves and restores the weights, hidden state, optimizer slots, best weights and progress of a run."""

    def __init__(self, run_directory: RunDirectory, model: LanguageModel, slots: list[tf.Variable]) -> None:
        self._run_directory = run_directory
        self._weights = [parameter.variable for parameter in model.parameters]
        self._variables = {"state": model.state}
        self._variables |= {f"weights_{index}": variable for index, variable in enumerate(self._weights)}
        self._variables |= {f"optimizer_{index}": slot for index, slot in enumerate(slots)}

    def save_checkpoint(self, progress: TrainingProgress, best_weights: list[np.ndarray]) -> None:
        """Writes the checkpoint for `progress.step` and deletes older ones beyond `_MAX_CHECKPOINTS`."""
        arrays: dict[str, Any] = {"position": np.array(json.dumps(dataclasses.asdict(progress)))}
        arrays |= {name: variable.numpy() for name, variable in self._variables.items()}
        arrays |= {f"best_{index}": weights for index, weights in enumerate(best_weights)}
        path = self._run_directory.get_checkpoint_path(progress.step)
        with atomic.write_file_atomically(path) as temp_path:
            np.savez(temp_path, **arrays)
        newest_first = [other_path for other_path in self._run_directory.list_checkpoints() if other_path <= path]
        for stale_path in newest_first[_MAX_CHECKPOINTS:]:
            stale_path.unlink()

    def restore_checkpoint(self, warn: Callable[[str], None]) -> tuple[TrainingProgress, list[np.ndarray]]:
        """Loads the newest valid checkpoint and returns its progress and best weights.

        Calls `warn` for each corrupt checkpoint. Returns the initial progress if the run has no checkpoint.
        """
        paths = self._run_directory.list_checkpoints()
        for path in paths:
            try:
                return self._load_checkpoint(path)
            except Exception as error:  # zipfile, NumPy, json and Keras each raise different exception types.
                warn(f"{path} is corrupt ({error}) and is skipped.")
        if paths:
            raise UsageError(
                f"No checkpoint in {self._run_directory.checkpoints} can be read. "
                "Restore one from a backup, or use a new --save_path."
            )
        return TrainingProgress(), []

    def _load_checkpoint(self, path: Path) -> tuple[TrainingProgress, list[np.ndarray]]:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            progress = TrainingProgress.from_json(arrays["position"].item())
            for name, variable in self._variables.items():
                variable.assign(_read_array(arrays, name, variable))
            if not progress.best_perplexity:
                return progress, []
            best_weights = [
                _read_array(arrays, f"best_{index}", variable) for index, variable in enumerate(self._weights)
            ]
            return progress, best_weights


def _read_array(arrays: np.lib.npyio.NpzFile, name: str, variable: tf.Variable) -> np.ndarray:
    """Returns `arrays[name]` after checking that it is finite and has the shape of `variable`."""
    values = arrays[name]
    expected_shape = tuple(variable.shape)
    if values.shape != expected_shape:
        raise ValueError(f"array {name} has shape {values.shape}, expected {expected_shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"array {name} contains NaN or infinity")
    return values
