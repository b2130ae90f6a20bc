"""Tests how --minutes plans a run and reschedules its epochs. The clock is simulated, so no real time is asserted."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tf_ptb
from tests.support import read_last_checkpoint, read_metrics, train_without_export, write_text
from tf_ptb import Config, UsageError
from tf_ptb.config.schedule_history import parse_schedule_history
from tf_ptb.run_directory import RunDirectory, RunMetadata
from tf_ptb.text.batches import Batches
from tf_ptb.training import launcher, trainer
from tf_ptb.training.budget import scheduling
from tf_ptb.training.budget.planning import Planner
from tf_ptb.training.budget.profiling import PhaseDurations
from tf_ptb.training.checkpoints import TrainingProgress
from tf_ptb.training.evaluation import split_evaluator
from tf_ptb.training.loop import Schedule, StepMetrics, TrainingLoop
from tf_ptb.training.reporting.console import ConsoleReporter

BUDGET_MINUTES = 3
BUDGET_SECONDS = 60 * BUDGET_MINUTES


class FakeClock:
    """A substitute for the `time` module that advances only when a test adds to `seconds`."""

    def __init__(self):
        self.seconds = 0

    def monotonic(self):
        return self.seconds


@contextlib.contextmanager
def simulate_timing(durations):
    """Yields the FakeClock of training. Profiling returns `durations`, and each graph call runs one step."""
    clock = FakeClock()
    with (
        mock.patch.object(tf_ptb, "time", clock),
        mock.patch.object(scheduling, "time", clock),
        mock.patch.object(trainer, "time", clock),
        mock.patch.object(scheduling, "profile_phases", return_value=durations),
        mock.patch.object(trainer, "_SECONDS_PER_EXECUTION", 1e-9),
    ):
        yield clock


class SimulatedRun:
    """Plans and trains a run of BUDGET_MINUTES with the real Trainer, but without a model or files.

    Args:
        profiled_step_seconds: The step duration that profiling reports.
        get_step_seconds: Returns the actual duration of a zero-based step.
        validation_seconds: The duration that profiling reports for the valid split.
        test_seconds: The duration that profiling reports for the test split.
        first_validation_seconds: The actual duration of the validation after the first full epoch.
        build_seconds: The actual duration of building a model.
    """

    def __init__(
        self,
        profiled_step_seconds=1,
        get_step_seconds=lambda step: 1,
        token_count=50_000,
        validation_seconds=0,
        test_seconds=0,
        first_validation_seconds=0,
        build_seconds=0,
        **overrides,
    ):
        self._get_step_seconds = get_step_seconds
        self._first_validation_seconds = first_validation_seconds
        self._build_seconds = build_seconds
        self._ids = np.arange(token_count) % 500
        self.console = mock.Mock()
        self.built_configs = []
        self.learning_rates = []

        config = Config(minutes=BUDGET_MINUTES, tokenizer="subword", **overrides)
        corpus = mock.Mock(ids={"valid": range(100), "test": range(100)})
        budget = scheduling.TimeBudget(BUDGET_MINUTES, start_time=0)
        durations = PhaseDurations(profiled_step_seconds, validation_seconds, test_seconds, compilation=0)
        with (
            simulate_timing(durations) as self._clock,
            mock.patch.object(scheduling, "estimate_budget_macs_per_second", return_value=1e10),
        ):
            planner = Planner(np.bincount(self._ids))
            self.plan = scheduling.plan_timed_run(budget, config, corpus, planner, self._build_loop)
            stored_configs = self._run_trainer(corpus)

        self.reschedule_count = len(stored_configs)
        self.final_config = stored_configs[-1] if stored_configs else self.plan.config
        self.step_count = len(self.learning_rates)
        self.elapsed_seconds = self._clock.seconds

    @property
    def planned_step_count(self):
        return Schedule(self.plan.config, self.plan.loop.batches.steps_per_epoch).last_step

    @property
    def has_decayed_learning_rate(self):
        return self.learning_rates[-1] < self.final_config.learning_rate / 20

    def _run_trainer(self, corpus):
        """Runs the training loop, and returns the configs that it stored when it rescheduled."""
        plan = self.plan
        run_directory = mock.Mock()
        run_directory.read_metadata.return_value = RunMetadata(plan.config, {}, {})
        checkpoint_manager_class = mock.Mock()
        checkpoint_manager_class.return_value.restore_checkpoint.return_value = (TrainingProgress(), [])
        with (
            mock.patch.multiple(
                trainer,
                SplitEvaluator=mock.DEFAULT,
                writer=mock.DEFAULT,
                TensorBoardLogger=mock.DEFAULT,
                CheckpointManager=checkpoint_manager_class,
            ),
            mock.patch.object(trainer.Trainer, "_finish_epoch", self._finish_epoch),
            mock.patch.object(trainer.Trainer, "_save_checkpoint"),
            trainer.Trainer(
                plan.config, plan.loop, corpus, run_directory, self.console, 0, plan.epoch_scheduler
            ) as simulated_trainer,
        ):
            simulated_trainer.run_training_loop(stop_signals=[])
        return [call.args[0].config for call in run_directory.write_metadata.call_args_list]

    def _build_loop(self, config):
        self.built_configs.append(config)
        self._clock.seconds += self._build_seconds
        loop = TrainingLoop.__new__(TrainingLoop)
        loop.model = mock.Mock()
        loop.optimizer = mock.Mock()
        loop.batches = Batches(self._ids, config.batch_size, config.num_steps)
        loop.run_steps = self._run_steps
        return loop

    def _run_steps(self, ids, first_step, learning_rates):
        self._clock.seconds += self._get_step_seconds(first_step)
        self.learning_rates.extend(learning_rates)
        zeros = np.zeros(len(learning_rates))
        return StepMetrics(learning_rates, losses=zeros, gradient_norms=zeros, clipped=zeros)

    def _finish_epoch(self):
        if len(self.learning_rates) == self.plan.loop.batches.steps_per_epoch:
            self._clock.seconds += self._first_validation_seconds


def simulate_pause(pause_step, pause_seconds):
    """Returns a SimulatedRun whose steps take a second each, plus `pause_seconds` at `pause_step`."""
    return SimulatedRun(get_step_seconds=lambda step: 1 + pause_seconds if step == pause_step else 1)


def train_at_half_profiled_speed(corpus_path, run_directory, **overrides):
    """Trains a real model whose steps are profiled at one second and take two.

    Returns the simulated seconds of the run and its stored config.
    """
    original_run_steps = TrainingLoop.run_steps

    def run_steps_and_advance_clock(loop, ids, first_step, learning_rates):
        clock.seconds += 2 * int(np.count_nonzero(learning_rates))  # A dry run has a learning rate of 0.
        return original_run_steps(loop, ids, first_step, learning_rates)

    config = Config(data_path=corpus_path, save_path=run_directory, hidden_size=8, num_steps=4, **overrides)
    with (
        simulate_timing(PhaseDurations(step=1, validation=0, test=0, compilation=0)) as clock,
        mock.patch.object(scheduling, "_should_keep_model", return_value=True),
        mock.patch.object(TrainingLoop, "run_steps", run_steps_and_advance_clock),
    ):
        train_without_export(config, quiet=False)
    return clock.seconds, RunDirectory(run_directory).read_metadata().config


def read_checkpoint_without_best_weights(run_directory):
    return {name: array for name, array in read_last_checkpoint(run_directory).items() if "best" not in name}


def test_plan_trains_partial_epoch_on_slow_machine_and_reserves_evaluation_time():
    run = SimulatedRun(token_count=10**6, validation_seconds=20, test_seconds=40)
    assert "time to train on" in run.plan.summary
    assert run.final_config.total_epoch < 1
    assert run.has_decayed_learning_rate
    assert 100 < run.step_count < BUDGET_SECONDS - 20 - 40


def test_plan_rebuilds_model_when_throughput_estimate_is_far_off():
    initial_config, revised_config = SimulatedRun(profiled_step_seconds=2, build_seconds=18).built_configs
    assert initial_config.keep_prob < 1
    assert revised_config.keep_prob == 1


def test_plan_rebuilds_model_only_if_build_time_is_small_for_the_estimation_error():
    options = {"token_count": 10**7, "batch_size": 32, "max_steps": 1}
    initial_config = SimulatedRun(**options).built_configs[0]
    estimated_step_count = initial_config.total_epoch * 10**7 / (32 * 35)
    # At this speed, 160 seconds of training cover 2.5 times the estimated steps.
    step_seconds = 160 / (2.5 * estimated_step_count)
    assert len(SimulatedRun(step_seconds, build_seconds=2, **options).built_configs) == 2
    assert len(SimulatedRun(step_seconds, build_seconds=18, **options).built_configs) == 1


def test_2014_preset_keeps_hyperparameters_and_ends_early_on_fast_machine():
    run = SimulatedRun(1e-3, lambda step: 1e-3, token_count=5000, model="small")
    assert "ends early, at the preset's last epoch" in run.plan.summary
    config = run.final_config
    assert (config.total_epoch, config.optimizer, config.schedule) == (13, "sgd", "staircase")


def test_total_epoch_override_beyond_budget_is_kept_and_reported_and_shrinks_model():
    fast_plan = SimulatedRun(profiled_step_seconds=1e-3, total_epoch=2, max_steps=1).plan
    slow_plan = SimulatedRun(profiled_step_seconds=200, total_epoch=2, max_steps=1).plan
    assert "too little for --total_epoch" in slow_plan.summary
    assert "too little" not in fast_plan.summary
    assert slow_plan.config.hidden_size < fast_plan.config.hidden_size
    assert slow_plan.config.total_epoch == 2
    assert fast_plan.config.total_epoch == 2


@pytest.mark.parametrize("preset", ["quick", "small"])
@pytest.mark.parametrize(("change_step", "step_seconds"), [(0, 2), (80, 2), (0, 0.6)])
def test_run_ends_on_time_when_step_duration_changes(preset, change_step, step_seconds):
    run = SimulatedRun(get_step_seconds=lambda step: step_seconds if step >= change_step else 1, model=preset)
    assert 160 < run.elapsed_seconds < 1.1 * BUDGET_SECONDS
    assert run.has_decayed_learning_rate


def test_short_pause_does_not_reschedule():
    assert simulate_pause(pause_step=100, pause_seconds=3).reschedule_count == 0


def test_long_pause_reschedules_once_and_costs_only_its_duration():
    run = simulate_pause(pause_step=15, pause_seconds=40)
    assert run.reschedule_count == 1
    assert 170 < run.elapsed_seconds < BUDGET_SECONDS


def test_pause_beyond_budget_leaves_steps_for_learning_rate_decay():
    short_pause_run = simulate_pause(pause_step=100, pause_seconds=3)
    long_pause_run = simulate_pause(pause_step=100, pause_seconds=10_000)
    assert 115 < long_pause_run.step_count < short_pause_run.step_count


def test_speedup_does_not_exceed_max_epochs_or_max_steps():
    assert SimulatedRun(get_step_seconds=lambda step: 0.2, token_count=3000).final_config.total_epoch == 60
    limited_run = SimulatedRun(get_step_seconds=lambda step: 0.5, max_steps=60)
    assert limited_run.step_count == 60
    assert limited_run.reschedule_count == 0


def test_speedup_extends_run_only_before_its_last_step():
    two_step_run = SimulatedRun(100, lambda step: 20)
    assert two_step_run.planned_step_count == 2
    assert two_step_run.reschedule_count == 1
    one_step_run = SimulatedRun(150, lambda step: 20)
    assert one_step_run.step_count == 1
    assert one_step_run.reschedule_count == 0


def test_slow_first_validation_does_not_reschedule():
    run = SimulatedRun(token_count=5000, first_validation_seconds=8)
    assert run.final_config.total_epoch > 3
    assert run.reschedule_count == 0


def test_truncated_staircase_schedule_becomes_linear():
    truncated_by_plan = SimulatedRun(4, lambda step: 4, token_count=5000, model="small")
    truncated_by_slowdown = SimulatedRun(1, lambda step: 4, token_count=5000, model="small")
    assert truncated_by_plan.plan.config.schedule == "linear"
    assert truncated_by_slowdown.plan.config.schedule == "staircase"
    assert truncated_by_plan.plan.summary.endswith("--minutes=3")
    assert truncated_by_plan.has_decayed_learning_rate
    assert truncated_by_slowdown.has_decayed_learning_rate


def test_estimate_durations_extrapolates_from_prefix_of_each_held_out_split():
    corpus = SimpleNamespace(ids={"valid": np.zeros(10**6), "test": np.zeros(500)}, has_independent_lines=False)
    with (
        mock.patch.object(split_evaluator, "LossEvaluator") as evaluator_class,
        # The mocked loss is reported as the duration: one second per time step.
        mock.patch.object(split_evaluator.timeit, "timeit", lambda function, number: function()),
    ):
        compute_batched_loss = evaluator_class.return_value.compute_batched_loss
        compute_batched_loss.side_effect = lambda ids, batch_size: len(ids) / batch_size
        durations = split_evaluator.SplitEvaluator(None, corpus, batch_size=20).estimate_durations()
    assert durations == pytest.approx((10**6 / 20, 500))
    assert max(len(call.args[0]) for call in compute_batched_loss.call_args_list) < 10**5


def test_rescheduled_epochs_are_reported_and_stored_and_not_extended_on_resume(corpus_path, tmp_path, capsys):
    seconds, stored_config = train_at_half_profiled_speed(corpus_path, tmp_path, minutes=BUDGET_MINUTES)
    stderr = capsys.readouterr().err
    last_metrics = read_metrics(tmp_path)[-1]
    assert 160 < seconds < 1.1 * BUDGET_SECONDS
    assert "for --minutes=3" in stderr
    assert "The machine has slowed" in stderr
    assert (stored_config.model, stored_config.hidden_size) == ("quick", 8)
    assert last_metrics["learning_rate"] < stored_config.learning_rate / 20
    (hparams_path,) = (tmp_path / "tensorboard").glob("events.*")
    assert np.float64(stored_config.total_epoch).tobytes() in hparams_path.read_bytes()
    train_without_export(Config(save_path=tmp_path))
    assert read_metrics(tmp_path)[-1] == last_metrics


@pytest.mark.parametrize("preset", ["quick", "small"])
@pytest.mark.parametrize("seed", range(5))
def test_learning_rate_never_rises_under_changing_load_and_stored_config_reproduces_it(preset, seed):
    load_levels = np.random.default_rng(seed).choice([0.3, 1, 3], 100)
    run = SimulatedRun(get_step_seconds=lambda step: load_levels[step // 25], token_count=8000, model=preset)
    assert run.reschedule_count > 0
    assert np.all(np.diff(run.learning_rates) <= 0)
    assert run.console.print_message.call_count == 1
    schedule = Schedule(run.final_config, run.plan.loop.batches.steps_per_epoch)
    np.testing.assert_array_equal(schedule.get_learning_rates(np.arange(schedule.last_step)), run.learning_rates)


def test_stored_config_reproduces_run_truncated_below_one_epoch(corpus_path, tmp_path):
    _, stored_config = train_at_half_profiled_speed(
        corpus_path, tmp_path / "timed", minutes=3, batch_size=24, tokenizer="chars"
    )
    assert stored_config.total_epoch < 1 < parse_schedule_history(stored_config.schedule_history)[0].total_epoch
    assert not stored_config.permute_segments
    settings = json.loads((tmp_path / "timed/config.json").read_text())["settings"]
    train_without_export(Config(**settings | {"minutes": None, "save_path": tmp_path / "repeated"}))
    np.testing.assert_equal(read_last_checkpoint(tmp_path / "repeated"), read_last_checkpoint(tmp_path / "timed"))


def test_tiny_budget_trains_shortest_run_and_budget_for_existing_run_names_total_epoch(corpus_path, tmp_path):
    train_without_export(Config(data_path=corpus_path, minutes=0.001, save_path=tmp_path))
    assert read_metrics(tmp_path)[-1]["step"] == 1
    with pytest.raises(UsageError, match="raise --total_epoch"):
        train_without_export(Config(minutes=2, save_path=tmp_path))


def test_slowdown_does_not_reduce_total_epoch_override(corpus_path, tmp_path):
    seconds, stored_config = train_at_half_profiled_speed(
        corpus_path, tmp_path, minutes=1, total_epoch=1.5, tuned_for_tokens=0
    )
    assert stored_config.total_epoch == 1.5
    assert seconds > 120
    epoch_metrics = read_metrics(tmp_path)
    assert epoch_metrics[1]["step"] == round(1.5 * epoch_metrics[0]["step"])


def test_profiling_does_not_change_weights_and_resume_reuses_stored_plan(corpus_path, tmp_path, capsys):
    timed_directory = tmp_path / "timed"
    untimed_directory = tmp_path / "untimed"
    overrides = {"data_path": corpus_path, "hidden_size": 8, "num_steps": 6}
    train_without_export(Config(**overrides, max_steps=15, minutes=0.5, save_path=timed_directory))
    stored_values = json.loads((timed_directory / "config.json").read_text())["settings"]
    with mock.patch.object(launcher, "plan_timed_run", side_effect=AssertionError):
        train_without_export(Config(save_path=timed_directory, max_steps=40, minutes=0.5), quiet=False)
    assert "--minutes has no effect" in capsys.readouterr().err

    untimed_overrides = {"max_steps": 40, "minutes": None, "tuned_for_tokens": 0, "save_path": untimed_directory}
    train_without_export(Config(**stored_values | overrides | untimed_overrides))
    np.testing.assert_equal(
        read_checkpoint_without_best_weights(timed_directory), read_checkpoint_without_best_weights(untimed_directory)
    )


def test_minutes_rejects_one_character_corpus_as_too_short(tmp_path):
    with pytest.raises(UsageError, match="Add text"):
        train_without_export(Config(data_path=write_text(tmp_path / "a.txt", "a"), minutes=1))


def test_minutes_is_rejected_with_multiple_workers(corpus_path):
    cluster = mock.Mock(broadcast_failures=contextlib.nullcontext)
    with pytest.raises(UsageError, match="one machine"):
        launcher._run_chief(cluster, Config(data_path=corpus_path, minutes=1), ConsoleReporter(quiet=True), 0.0)
