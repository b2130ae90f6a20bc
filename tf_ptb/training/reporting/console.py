"""Progress output on stderr: a progress bar on an interactive terminal, and log lines otherwise."""

import contextlib
import datetime
import sys
import textwrap
import time
from collections.abc import Iterator

import tensorflow as tf
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tf_ptb.config import Config
from tf_ptb.run_directory import RunDirectory
from tf_ptb.text.corpus import Corpus
from tf_ptb.text.io.selection import SPLITS, format_file_names
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.training.loop import TrainingLoop
from tf_ptb.utils import paths, terminal

_LOG_INTERVAL_SECONDS = 15
_LABEL_WIDTH = 13
_PREVIEW_TOKENS = 60
_PREVIEW_CHARACTERS = 60


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raises BrokenPipeError for the caller to handle. Rich's default is to exit with code 1."""
        self.quiet = True
        raise BrokenPipeError


class ConsoleReporter:
    """Prints a run's header, progress and epoch metrics. With `quiet`, it prints nothing."""

    def __init__(self, quiet: bool) -> None:
        # A notebook shows stderr in red, and cannot redraw a progress bar although it claims to be a terminal.
        is_notebook = "ipykernel" in sys.modules
        self._console = _Console(
            stderr=not is_notebook, quiet=quiet, force_jupyter=False, force_terminal=False if is_notebook else None
        )
        self._progress_bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task_id = self._progress_bar.add_task("", total=1, status="")
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def print_message(self, message: str, indent: int = 0) -> None:
        """On a terminal, wraps `message` at spaces, and indents the continuation lines."""
        if self._console.is_terminal:
            message = textwrap.fill(
                message,
                self._console.width,
                subsequent_indent=" " * indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        self._console.out(message, highlight=False)

    def print_row(self, label: str, value: str) -> None:
        self.print_message(f"{label:<{_LABEL_WIDTH}} {value}", indent=_LABEL_WIDTH + 1)

    def print_header(self, corpus: Corpus, config: Config, loop: TrainingLoop, run_directory: RunDirectory) -> None:
        """Prints the corpus, model, hyperparameters, devices and output paths of a run."""
        model = loop.model
        split_sizes = ", ".join(f"{len(corpus.ids[split]):,} {split}" for split in SPLITS)
        parameter_count = sum(parameter.variable.shape.num_elements() for parameter in model.parameters)
        self.print_row("corpus", f"{corpus.name}: {split_sizes} tokens")
        if config.data_path is not None:
            self._print_files(corpus)
        rows = {
            "vocabulary": _describe_vocabulary(corpus),
            "model": f"{config.num_layers} x {config.hidden_size} {config.cell}, {parameter_count:,} parameters",
            "preset": (
                f"{config.model}: {config.optimizer}, learning rate {config.learning_rate:g} ({config.schedule}), "
                f"{config.total_epoch:g} epochs of {loop.batches.steps_per_epoch:,} steps, "
                f"batches of {config.batch_size} x {config.num_steps}"
            ),
            "dropout": (
                f"keeps {config.keep_prob:.0%} of activations, {config.keep_recurrent:.0%} of recurrent weights "
                f"and {config.keep_words:.0%} of embedding rows"
            ),
            "device": _describe_devices(model.distribute_strategy.num_replicas_in_sync),
            "precision": f"{model.precision} matmuls, float32 weights",
            "run directory": str(run_directory.path),
        }
        for label, value in rows.items():
            self.print_row(label, value)
        # A command is not wrapped, so that it can be pasted.
        command = f"tensorboard --logdir {paths.quote_for_shell(str(run_directory.tensorboard))}"
        self._console.out(f"{'monitor':<{_LABEL_WIDTH}} {command}", highlight=False)
        self._next_log_time = time.monotonic()

    def _print_files(self, corpus: Corpus) -> None:
        files = [file for group in corpus.selection.files.values() for file in group]
        self.print_row("files", f"{len(files):,} read: {format_file_names(files)}")
        for line in corpus.selection.describe_skipped():
            self.print_row("skipped", line)
        tokens = corpus.vocabulary.ids_to_tokens(corpus.ids["train"][:_PREVIEW_TOKENS].tolist())
        first_line = corpus.tokenizer.detokenize(tokens).strip().partition("\n")[0]
        self.print_row("first line", terminal.escape_controls(first_line[:_PREVIEW_CHARACTERS]))

    @contextlib.contextmanager
    def show_progress_bar(self, label: str) -> Iterator[None]:
        self._progress_bar.update(self._task_id, description=label, completed=0, status="")
        with self._progress_bar if self._console.is_interactive else contextlib.nullcontext():
            yield

    def report_tokenizing(self, completed_fraction: float) -> None:
        self._update_progress("tokenizing", completed_fraction, f"{completed_fraction:4.0%}")

    def report_progress(
        self,
        epoch_label: str,
        epoch_fraction: float,
        perplexity: float,
        tokens_per_second: float,
        remaining_seconds: float,
    ) -> None:
        """Shows the progress within an epoch. `remaining_seconds` is the time until the end of training."""
        eta = datetime.timedelta(seconds=round(remaining_seconds))
        status = f"{epoch_fraction:4.0%}  perplexity {perplexity:.1f}  {tokens_per_second:,.0f} tokens/s  ETA {eta}"
        self._update_progress(f"epoch {epoch_label}", epoch_fraction, status)

    def print_epoch(self, metrics: dict[str, float]) -> None:
        """Prints one record of metrics.jsonl as a line."""
        split_metrics = "  ".join(
            f"{split} {metrics[f'{split}_perplexity']:7.2f} ({metrics[f'{split}_bits_per_byte']:.3f} bits/byte)"
            for split in SPLITS
            if f"{split}_perplexity" in metrics
        )
        self.print_message(
            f"epoch {metrics['epoch']:>2}  lr {metrics['learning_rate']:<8.3g} {split_metrics}  "
            f"{metrics['words_per_second']:,.0f} tokens/s  {metrics['seconds']:.0f} s",
            indent=len("epoch NN  "),
        )

    def _update_progress(self, label: str, completed_fraction: float, status: str) -> None:
        if self._console.is_interactive:
            self._progress_bar.update(
                self._task_id, description=label, completed=completed_fraction, status=status, refresh=True
            )
        elif time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            self.print_message(f"  {label} {status}")


def _describe_vocabulary(corpus: Corpus) -> str:
    description = f"{len(corpus.vocabulary):,} ({corpus.tokenizer.name} tokenizer)"
    tokenizer = corpus.tokenizer
    if isinstance(tokenizer, SubwordTokenizer) and tokenizer.name == "subword":
        texts = (data.decode("utf-8", "replace") for data in tokenizer.ids_by_bytes)
        if all(len(text) == 1 for text in texts):
            description += "; characters only, since no words recur to learn subwords from"
    if not corpus.vocabulary.has_bytes:
        oov_rates = ", ".join(f"{corpus.get_oov_rate(split):.1%} of {split}" for split in SPLITS)
        description += f"; out-of-vocabulary: {oov_rates}"
    return description


def _describe_devices(replica_count: int) -> str:
    description = "CPU"
    if gpus := tf.config.get_visible_devices("GPU"):
        gpu_name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
        description = f"GPU ({gpu_name})"
    if replica_count > 1:
        description += f", on {replica_count} replicas"
    return description
