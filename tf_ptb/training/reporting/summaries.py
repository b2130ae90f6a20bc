"""TensorBoard summaries: scalars, histograms, text samples, hyperparameters and the embedding projector."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorboard.plugins import projector
from tensorboard.plugins.hparams import summary_v2 as hparams  # Its `api` module needs tf.keras.
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tf_ptb import stored_formats
from tf_ptb.config import Config, field_specs
from tf_ptb.model import LanguageModel
from tf_ptb.text.io.selection import SPLITS
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.training.loop import StepMetrics

# Distinguishes tf_ptb's event files from those of other programs, which must not be deleted or truncated.
_EVENT_FILE_SUFFIX = ".tf_ptb"
# The TensorBoard run in the log directory itself. It holds the hyperparameters and the final metrics.
_ROOT_RUN = "."
_FLUSH_INTERVAL_MILLISECONDS = 5000
_LEADING_HPARAMS = ("model", "cell", "hidden_size", "num_layers", "embedding_size", "vocab_size")
# The upper bound of an HParams domain, for numeric fields that have none.
_MAX_HPARAM_VALUE = 1e12
_MAX_HISTOGRAM_VALUES = 100_000
_MIN_CODE_FENCE_LENGTH = 3


class TensorBoardLogger:
    """Writes one TensorBoard run per split, so that the splits' curves for a tag appear in one chart."""

    def __init__(self, log_directory: Path, config: Config, checkpointed_sizes: dict[str, int]) -> None:
        """Truncates the event files to `checkpointed_sizes`, the result of `flush` at the restored checkpoint."""
        self._log_directory = log_directory
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._checkpointed_files = set(checkpointed_sizes)
        # The steps after the checkpoint will be logged again.
        for path in self._list_event_files(SPLITS):
            size = checkpointed_sizes.get(self._get_relative_path(path), 0)
            if not size or path.is_symlink():
                path.unlink()
            elif path.stat().st_size > size:
                with path.open("rb+") as file:
                    file.truncate(size)
        self.log_config(config)

    def log_config(self, config: Config) -> None:
        """Logs the hyperparameters. Replaces the root event file, because a run has one row in the HParams table."""
        if writer := self._writers.pop(_ROOT_RUN, None):
            writer.close()
        for path in self._list_event_files([_ROOT_RUN]):
            path.unlink()
        values = dict.fromkeys(_LEADING_HPARAMS) | field_specs.to_dict(config)
        path_fields = {name for name, (_, spec) in field_specs.get_field_specs(Config).items() if spec.is_path}
        hparam_values = {name: value for name, value in values.items() if value is not None and name not in path_fields}
        with self._get_writer(_ROOT_RUN).as_default():
            tf.summary.experimental.write_raw_pb(_serialize_hparams_config(hparam_values), step=0)
            run_path = self._log_directory.resolve().parent
            # The hash keeps runs with the same name in separate rows.
            hparams.hparams(hparam_values, trial_id=f"{run_path.name} ({zlib.crc32(bytes(run_path)):08x})")

    def log_steps(self, step: int, step_metrics: StepMetrics, tokens_per_second: float) -> None:
        """Logs one point per tag for the training steps that end at `step`."""
        scalars = {
            "loss": step_metrics.losses.mean(),
            "learning_rate": step_metrics.learning_rates[-1],
            "gradient/norm": step_metrics.gradient_norms.mean(),
            "gradient/share_clipped": step_metrics.clipped.mean(),
            "words_per_second": tokens_per_second,
        }
        self._write_scalars("train", step, scalars)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs the perplexity and bits per byte of each split in `metrics`."""
        for split in SPLITS:
            perplexity = metrics.get(f"{split}_perplexity")
            if perplexity is None:
                continue
            scalars = {
                # A duplicate tag that sorts first, because TensorBoard expands the first tag groups by default.
                "at_a_glance/perplexity": perplexity,
                "perplexity": perplexity,
                "bits_per_byte": metrics[f"{split}_bits_per_byte"],
            }
            self._write_scalars(split, step, scalars)

    def log_model(self, step: int, model: LanguageModel, sample: str) -> None:
        """Logs the generated text `sample` and a histogram of each parameter."""
        with self._get_writer("train").as_default(step):
            tf.summary.text("sample", format_code_block(sample))
            for name, _, variable in model.parameters:
                values = variable.numpy().ravel()
                if values.size > _MAX_HISTOGRAM_VALUES:
                    values = np.random.default_rng(0).choice(values, _MAX_HISTOGRAM_VALUES)
                tf.summary.histogram(f"weights/{name}", values)

    def log_results(self, step: int, metrics: dict[str, float]) -> None:
        self._write_scalars(_ROOT_RUN, step, {f"final/{name}": value for name, value in metrics.items()})

    def log_embeddings(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        """Writes the embedding matrix and its token labels for the projector."""
        # The vocabulary file is valid metadata: a single column needs no header, and tokens have no tabs or newlines.
        vocabulary.write(self._log_directory / "labels.tsv")
        # tf.train.CheckpointManager would delete every checkpoint that this state file lists, in any directory.
        (self._log_directory / "checkpoint").unlink(missing_ok=True)
        checkpoint = tf.train.Checkpoint(embedding=model.embedding.embeddings.value)
        manager = tf.train.CheckpointManager(
            checkpoint, self._log_directory, max_to_keep=1, checkpoint_name="embedding"
        )
        manager.save(checkpoint_number=0)
        projector_config = projector.ProjectorConfig()
        projector_config.embeddings.add(tensor_name="embedding/.ATTRIBUTES/VARIABLE_VALUE", metadata_path="labels.tsv")
        projector.visualize_embeddings(str(self._log_directory), projector_config)

    def flush(self) -> dict[str, int]:
        """Flushes the writers and returns the size of each split's event files, to be stored in a checkpoint.

        The root event file is excluded, because every start or resume rewrites it.
        """
        for writer in self._writers.values():
            writer.flush()
        return {self._get_relative_path(path): path.stat().st_size for path in self._list_event_files(SPLITS)}

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _get_relative_path(self, path: Path) -> str:
        return path.relative_to(self._log_directory).as_posix()

    def _list_event_files(self, run_names: Iterable[str]) -> list[Path]:
        """Returns the event files that tf_ptb wrote in the TensorBoard runs `run_names`."""
        return [
            path
            for run_name in run_names
            for path in (self._log_directory / run_name).glob("events.out.tfevents.*")
            if self._is_managed_file(path)
        ]

    def _is_managed_file(self, path: Path) -> bool:
        """Returns whether tf_ptb wrote the event file at `path`.

        Files of run formats 1 to 3 have no suffix. The checkpoint lists all of them except the root event file.
        """
        if path.name.endswith(_EVENT_FILE_SUFFIX) or self._get_relative_path(path) in self._checkpointed_files:
            return True
        return path.parent == self._log_directory and stored_formats.is_legacy_root_event_file(path)

    def _write_scalars(self, run_name: str, step: int, scalars: dict[str, float]) -> None:
        with self._get_writer(run_name).as_default(step):
            for tag, value in scalars.items():
                tf.summary.scalar(tag, value)

    def _get_writer(self, run_name: str) -> tf.summary.SummaryWriter:
        if run_name not in self._writers:
            self._writers[run_name] = tf.summary.create_file_writer(
                str(self._log_directory / run_name),
                flush_millis=_FLUSH_INTERVAL_MILLISECONDS,
                filename_suffix=_EVENT_FILE_SUFFIX,
            )
        return self._writers[run_name]


def _serialize_hparams_config(names: Iterable[str]) -> bytes:
    """Returns the serialized summary that declares the HParams columns: the fields `names` and the final metrics."""
    metrics = [
        hparams.Metric(f"final/{split}_{metric_name}")
        for metric_name in ("perplexity", "bits_per_byte")
        for split in ("valid", "test")
    ]
    summary = hparams.hparams_config_pb([_create_hparam(name) for name in names], metrics)
    plugin_data = summary.value[0].metadata.plugin_data
    hparams_data = HParamsPluginData.FromString(plugin_data.content)
    # TensorBoard lists the columns that have `differs` set first, and otherwise sorts by name.
    for column in hparams_data.experiment.hparam_infos:
        column.differs = column.name in _LEADING_HPARAMS
    plugin_data.content = hparams_data.SerializeToString()
    return summary.SerializeToString()


def _create_hparam(name: str) -> hparams.HParam:
    """Returns the HParam for the config field `name`.

    TensorBoard infers the column's type from the domain, and cannot sort or filter a column without one.
    """
    field_type, spec = field_specs.get_field_specs(Config)[name]
    if field_type in (int, float):
        return hparams.HParam(name, hparams.RealInterval(0.0, float(min(spec.at_most, _MAX_HPARAM_VALUE))))
    choices = [False, True] if field_type is bool else spec.choices
    return hparams.HParam(name, hparams.Discrete(choices) if choices else None)


def format_code_block(text: str) -> str:
    """Wraps `text` in a Markdown code fence. Otherwise TensorBoard would strip `<unk>` and interpret any markup."""
    max_backtick_count = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(_MIN_CODE_FENCE_LENGTH, max_backtick_count + 1)
    return f"{fence}\n{text}\n{fence}"
