"""The Penn Treebank LSTM language model on TensorFlow 2 and Keras.

Importing this package does not import TensorFlow; only training and exporting do.
"""

# Otherwise inspect.signature(load) would evaluate TrainedModel, which is not imported yet.
from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from tf_ptb.config import Config
from tf_ptb.errors import Diverged, InputWarning, Interrupted, UsageError, WorkerLost
from tf_ptb.run_directory import Results
from tf_ptb.utils.tensorflow_setup import import_tensorflow

if TYPE_CHECKING:
    from tf_ptb.inference.trained_model import TrainedModel

__version__ = "0.7.0"
__all__ = ["Config", "Diverged", "InputWarning", "Interrupted", "Results", "UsageError", "WorkerLost", "fit", "load"]


def fit(config: Config, *, quiet: bool = False) -> Results:
    """Trains, or resumes, the run in `config.save_path`, then tests and exports its best weights."""
    start_time = time.monotonic()
    import_tensorflow()
    from tf_ptb.training import launcher

    return launcher.launch_training(config, quiet, start_time)


def load(run: str | os.PathLike[str]) -> TrainedModel:
    """Opens the best weights of a run directory, or an ONNX export, to score, predict and generate."""
    from tf_ptb.inference.loading import load_model

    return load_model(run)
