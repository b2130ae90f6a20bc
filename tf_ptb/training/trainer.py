"""The outer training loop: it runs steps, records metrics, validates and checkpoints, then tests and exports."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_ptb.config import Config
from tf_ptb.errors import Diverged, Interrupted, UsageError
from tf_ptb.export import run_files
from tf_ptb.export.saved_model import writer
from tf_ptb.run_directory import Results, RunDirectory
from tf_ptb.text.corpus import Corpus
from tf_ptb.training.budget.scheduling import EpochScheduler
from tf_ptb.training.checkpoints import CheckpointManager
from tf_ptb.training.distributed.workers import Cluster
from tf_ptb.training.evaluation.split_evaluator import Metrics, SplitEvaluator
from tf_ptb.training.loop import Schedule, StepMetrics, TrainingLoop
from tf_ptb.training.reporting.console import ConsoleReporter
from tf_ptb.training.reporting.summaries import TensorBoardLogger
from tf_ptb.training.signals import defer_stop_signals
from tf_ptb.utils import paths

# The target duration of one graph call, which bounds the latency of the progress bar and of Ctrl-C.
_SECONDS_PER_EXECUTION = 0.5
# In nats per token. A uniform distribution over the largest vocabulary has a loss of 14.
_MAX_LOSS = 60.0
_SAMPLE_TOKEN_COUNT = 60


class Trainer:
    """Trains a run to its end, from its newest checkpoint if it has one. Use it as a context manager.

    Args:
        start_time: The `time.monotonic()` at which the command started.
        epoch_scheduler: Adjusts the number of epochs to --minutes, if that is set.
        cluster: The other workers, if this process is the chief of several.
    """

    def __init__(
        self,
        config: Config,
        loop: TrainingLoop,
        corpus: Corpus,
        run_directory: RunDirectory,
        console: ConsoleReporter,
        start_time: float,
        epoch_scheduler: EpochScheduler | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._schedule = Schedule(config, loop.batches.steps_per_epoch)
        self._loop = loop
        self._model = loop.model
        self._vocabulary = corpus.vocabulary
        self._run_directory = run_directory
        self._console = console
        self._epoch_scheduler = epoch_scheduler
        self._cluster = cluster
        self._evaluator = SplitEvaluator(loop.model, corpus, config.batch_size)
        self._generator = writer.create_graph_generator(loop.model, corpus.tokenizer, corpus.vocabulary)
        self._checkpoints = CheckpointManager(run_directory, loop.model, loop.optimizer.slots)

        self.progress, self._best_weights = self._checkpoints.restore_checkpoint(console.print_message)
        self._is_best_model_saved = False
        self._stale_export_formats: set[str] = set()
        self._time_origin = start_time - self.progress.seconds
        self._checkpoint_time = time.monotonic()
        self._checkpoint_step = self.progress.step
        self._steps_per_execution = 1
        if self.progress.step > self._schedule.last_step:
            raise UsageError(
                f"{run_directory.path} is already at step {self.progress.step:,}, and --total_epoch and --max_steps "
                f"end at step {self._schedule.last_step:,}. Raise them, or choose a new --save_path."
            )

    def __enter__(self) -> Trainer:
        """Opens the TensorBoard logs. The trainer changes no file before this."""
        self._tensorboard = TensorBoardLogger(
            self._run_directory.tensorboard, self._schedule.config, self.progress.event_file_sizes
        )
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._tensorboard.close()

    def train(self) -> Results:
        """Trains to the last step, then tests and exports the best weights. A stop signal raises Interrupted."""
        self._report_initial_progress()
        with defer_stop_signals() as stop_signals:
            try:
                with self._console.show_progress_bar("compiling"):
                    self.prepare_loop()
                    self.run_training_loop(stop_signals)
            except OSError as error:
                # A closed terminal or pipe must not lose the steps since the last checkpoint.
                if isinstance(error, BrokenPipeError):
                    self._save_pending_steps()
                if not stop_signals:
                    raise
            self._save_pending_steps()
        if stop_signals:
            raise Interrupted(stop_signals[0], self.progress.step, str(self._run_directory.path))
        return self._test_and_export()

    def prepare_loop(self) -> None:
        """Synchronizes the workers and compiles the training step."""
        progress = self.progress
        if self._cluster:
            self._cluster.synchronize_training_state(self._loop, progress.step)
        if progress.step < self._schedule.last_step:
            # Drop the metrics of a partial last epoch, which is about to be continued.
            progress.epochs = [
                epoch for epoch in progress.epochs if epoch["step"] % self._schedule.steps_per_epoch == 0
            ]
            self._run_directory.write_metrics(progress.epochs)
            self._loop.warm_up()

    def run_training_loop(self, stop_signals: list[int]) -> None:
        """Trains until the last step, or until a signal handler appends to `stop_signals`."""
        while self.progress.step < self._schedule.last_step and not stop_signals:
            self.run_iteration()

    def run_iteration(self) -> None:
        """Runs about half a second of steps, records their metrics, and validates or checkpoints if that is due."""
        progress = self.progress
        start_time = time.monotonic()
        if self._cluster:
            self._cluster.broadcast_message(self._steps_per_execution)
        step_metrics = self._loop.train_steps(self._schedule, progress.step, self._steps_per_execution)
        step_count = len(step_metrics.losses)
        seconds = time.monotonic() - start_time
        self._steps_per_execution = math.ceil(_SECONDS_PER_EXECUTION * step_count / seconds)

        self._check_divergence(step_metrics)
        self._record_steps(step_metrics, start_time, seconds)
        if progress.step % self._schedule.steps_per_epoch == 0 or progress.step == self._schedule.last_step:
            self._finish_epoch()
        else:
            self._report_progress()
            if time.monotonic() - self._checkpoint_time >= self._schedule.config.checkpoint_seconds:
                self._save_checkpoint()

        if self._epoch_scheduler:
            schedule = self._epoch_scheduler.update_schedule(self._schedule, progress.step, step_count, seconds)
            if schedule is not self._schedule:
                self._change_schedule(schedule)

    def _report_initial_progress(self) -> None:
        """Prints the starting step. A new fine-tuning run validates first, so its source's weights can stay best."""
        step = self.progress.step
        last_step = self._schedule.last_step
        if step == last_step:
            flag = "max_steps" if last_step == self._schedule.config.max_steps else "total_epoch"
            self._console.print_message(f"The run has ended, at step {last_step:,}. To train further, raise --{flag}.")
        elif step:
            self._console.print_message(f"Resuming at step {step:,} of {last_step:,}.")
        elif self._schedule.config.init_from:
            metrics = self._validate_model()
            self._tensorboard.log_metrics(0, metrics)
            self._console.print_message(
                f"Starting from valid perplexity {metrics['valid_perplexity']:.2f}, "
                f"{metrics['valid_bits_per_byte']:.4f} bits per byte."
            )

    def _check_divergence(self, step_metrics: StepMetrics) -> None:
        is_stable = (step_metrics.losses < _MAX_LOSS) & np.isfinite(step_metrics.gradient_norms)
        if not is_stable.all():
            index = int(is_stable.argmin())
            symptom = f"loss {step_metrics.losses[index]:.3g} nats per token"
            raise self._create_divergence_error(self.progress.step + index + 1, symptom)

    def _create_divergence_error(self, step: int, symptom: str) -> Diverged:
        message = f"Training diverged at step {step:,} ({symptom})."
        if self._checkpoint_step:
            message += f" The checkpoint of step {self._checkpoint_step:,} is kept in {self._run_directory.path}."
        return Diverged(f"{message} Lower --learning_rate (now {self._schedule.config.learning_rate:g}).")

    def _record_steps(self, step_metrics: StepMetrics, start_time: float, seconds: float) -> None:
        progress = self.progress
        step_count = len(step_metrics.losses)
        if progress.step % self._schedule.steps_per_epoch == 0:
            progress.epoch_loss = 0.0
            progress.epoch_training_seconds = 0.0
            progress.epoch_start_seconds = start_time - self._time_origin
        progress.step += step_count
        progress.epoch_loss += math.fsum(step_metrics.losses)
        progress.training_seconds += seconds
        progress.epoch_training_seconds += seconds
        tokens_per_second = step_count * self._loop.batches.tokens_per_batch / seconds
        self._tensorboard.log_steps(progress.step, step_metrics, tokens_per_second)

    def _report_progress(self) -> None:
        progress = self.progress
        steps_per_epoch = self._schedule.steps_per_epoch
        last_step = self._schedule.last_step
        finished_epochs, steps_in_epoch = divmod(progress.step, steps_per_epoch)
        epoch_length = min(steps_per_epoch, last_step - finished_epochs * steps_per_epoch)
        seconds_per_step = progress.epoch_training_seconds / steps_in_epoch
        self._console.report_progress(
            f"{finished_epochs + 1}/{math.ceil(last_step / steps_per_epoch)}",
            steps_in_epoch / epoch_length,
            self._evaluator.get_train_metrics(progress.epoch_loss / steps_in_epoch)["train_perplexity"],
            self._loop.batches.tokens_per_batch / seconds_per_step,
            (last_step - progress.step) * seconds_per_step,
        )

    def _change_schedule(self, schedule: Schedule) -> None:
        """Sets `schedule`, and writes its `total_epoch` to config.json for resuming."""
        config = schedule.config
        change = "slowed" if config.total_epoch < self._schedule.config.total_epoch else "sped up"
        is_first_change = not self._schedule.config.schedule_history
        self._schedule = schedule
        self._run_directory.write_metadata(dataclasses.replace(self._run_directory.read_metadata(), config=config))
        self._tensorboard.log_config(config)
        if is_first_change:
            self._console.print_message(
                f"The machine has {change}. To fit --minutes={config.minutes:g}, the run now has "
                f"{config.total_epoch:g} epochs. Later changes appear only in the progress and in config.json."
            )

    def _finish_epoch(self) -> None:
        """Validates, checkpoints and reports an epoch, or the partial epoch that ends the run."""
        with self._swap_weights(self._select_weights()):
            metrics = self._evaluate_and_log_epoch()
        self.progress.epochs.append(metrics)
        self._save_checkpoint()
        self._run_directory.write_metrics(self.progress.epochs)
        self._save_best_model()
        self._console.print_epoch(metrics)

    def _select_weights(self) -> list[np.ndarray]:
        """Returns the averaged weights, or an empty list if there are none or the last weights validate better.

        The averages are better while the learning rate is high, so the two are compared only at the last step.
        """
        averages = [average.numpy() for average in self._loop.optimizer.averages]
        if not averages or self.progress.step < self._schedule.last_step:
            return averages
        with self._swap_weights(averages):
            averaged_loss = self._evaluator.estimate_valid_loss()
        return [] if self._evaluator.estimate_valid_loss() < averaged_loss else averages

    def _evaluate_and_log_epoch(self) -> Metrics:
        progress = self.progress
        config = self._schedule.config
        epoch_index, batch_index = divmod(progress.step - 1, self._schedule.steps_per_epoch)
        steps_in_epoch = batch_index + 1
        metrics = {
            "epoch": epoch_index + 1,
            "step": progress.step,
            "learning_rate": float(self._schedule.get_learning_rates(np.array(progress.step - 1))),
            **self._evaluator.get_train_metrics(progress.epoch_loss / steps_in_epoch),
            **self._validate_model(),
            "words_per_second": steps_in_epoch * self._loop.batches.tokens_per_batch / progress.epoch_training_seconds,
        }
        if config.test_each_epoch:
            metrics |= self._evaluator.compute_test_metrics()
        self._tensorboard.log_metrics(progress.step, metrics)
        sample = self._generator.generate_sample(_SAMPLE_TOKEN_COUNT, config.seed)
        self._tensorboard.log_model(progress.step, self._model, sample)
        return metrics | {"seconds": time.monotonic() - self._time_origin - progress.epoch_start_seconds}

    def _validate_model(self) -> Metrics:
        """Returns the validation metrics, and keeps a copy of the weights if they are the best so far."""
        loss = self._evaluator.compute_valid_loss()
        if not loss < _MAX_LOSS:
            raise self._create_divergence_error(self.progress.step, f"validation loss {loss:.3g} nats per token")
        if math.exp(loss) < (self.progress.best_perplexity or math.inf):
            self.progress.best_perplexity = math.exp(loss)
            self._best_weights = self._model.get_parameters()
            self._is_best_model_saved = False
        return self._evaluator.get_valid_metrics(loss)

    @contextlib.contextmanager
    def _swap_weights(self, weights: list[np.ndarray]) -> Iterator[None]:
        """Temporarily loads `weights` into the model. An empty list leaves the model unchanged."""
        if not weights:
            yield
            return
        training_weights = self._model.get_parameters()
        self._model.set_parameters(weights)
        try:
            yield
        finally:
            self._model.set_parameters(training_weights)

    def _save_best_model(self) -> None:
        """Writes the best weights for the inference commands and the embedding projector, if they have changed."""
        if self._is_best_model_saved:
            return
        with self._swap_weights(self._best_weights):
            run_files.save_model_and_graph(self._model, self._run_directory)
            self._tensorboard.log_embeddings(self._model, self._vocabulary)
            self._report_stale_exports()
        self._is_best_model_saved = True

    def _report_stale_exports(self) -> None:
        """Names each ONNX or LiteRT export in the run directory once, when the best weights no longer match it."""
        path = self._run_directory.path
        for export_format in run_files.find_stale_exports(self._model, self._run_directory):
            if export_format not in self._stale_export_formats:
                self._stale_export_formats.add(export_format)
                self._console.print_message(
                    f"{path / export_format} is stale: the run has newer weights. After training, refresh it with "
                    f"`python -m tf_ptb.export {paths.quote_for_shell(str(path))} --format={export_format}`."
                )

    def _save_pending_steps(self) -> None:
        if self.progress.step > self._checkpoint_step:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        progress = self.progress
        if not all(np.isfinite(weights).all() for weights in self._model.get_parameters()):
            raise self._create_divergence_error(progress.step, "the weights are not finite")
        progress.seconds = time.monotonic() - self._time_origin
        progress.event_file_sizes = self._tensorboard.flush()
        self._checkpoints.save_checkpoint(progress, self._best_weights)
        self._checkpoint_time = time.monotonic()
        self._checkpoint_step = progress.step

    def _test_and_export(self) -> Results:
        """Evaluates the best weights on the test split, and writes them as a SavedModel."""
        progress = self.progress
        if not progress.epochs or progress.epochs[-1]["step"] != progress.step:
            self._finish_epoch()
        assert progress.best_perplexity is not None
        self._run_directory.write_metrics(progress.epochs)
        self._save_best_model()
        self._model.set_parameters(self._best_weights)
        self._console.print_message("Testing and exporting the best weights.")
        metrics = self._evaluator.get_valid_metrics(math.log(progress.best_perplexity))
        # The export and the test each occupy one core, so they run concurrently.
        with ThreadPoolExecutor(1) as executor:
            export = executor.submit(writer.write_saved_model, self._generator, self._run_directory.saved_model)
            metrics |= self._evaluator.compute_test_metrics()
        export.result()
        self._tensorboard.log_results(progress.step, metrics)
        results = Results(
            **metrics,
            words_per_second=progress.step * self._loop.batches.tokens_per_batch / progress.training_seconds,
            seconds=time.monotonic() - self._time_origin,
            save_path=str(self._run_directory.path),
        )
        self._run_directory.write_results(results)
        return results
