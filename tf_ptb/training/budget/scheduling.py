"""Fits a run into --minutes: at its start, and again whenever the machine's speed changes."""

import dataclasses
import datetime
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tf_ptb.config import Config
from tf_ptb.config.schedule_history import EarlierPlan, append_plan
from tf_ptb.text.corpus import Corpus
from tf_ptb.training.budget.planning import EPOCHS_WITHOUT_DROPOUT, Planner, can_extend_epochs, get_max_epochs
from tf_ptb.training.budget.profiling import (
    TRAINING_TO_FORWARD_MAC_RATIO,
    PhaseDurations,
    estimate_budget_macs_per_second,
    profile_phases,
)
from tf_ptb.training.loop import Schedule, TrainingLoop

# These are fractions of --minutes.
_PLANNED_FRACTION = 0.97  # The remainder is a safety margin for speed fluctuations.
_MIN_TRAINING_FRACTION = 0.25  # Training gets this much, however long tokenizing and testing take.
_TOLERANCE_FRACTION = 0.05  # The epochs change only if the end time would be off by more.
_CHECK_INTERVAL_FRACTION = 0.1
_PROFILING_FRACTION = 0.02
_REFERENCE_REBUILD_FRACTION = 0.1

_MAX_PROFILING_SECONDS = 5
# The estimate for compilation, the first sample and the export, until they are profiled.
_DEFAULT_OVERHEAD_SECONDS = 7
_TOLERATED_EPOCH_RATIO = 2
_TOLERATED_EPOCH_RATIO_WITHOUT_DROPOUT = 4


@dataclasses.dataclass(frozen=True)
class TimeBudget:
    """The wall-clock budget of a command that started at the `time.monotonic()` value `start_time`."""

    minutes: float
    start_time: float

    @property
    def seconds(self) -> float:
        return 60 * self.minutes

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_training_seconds_left(self, reserved_seconds: float, trained_seconds: float = 0) -> float:
        """Returns the time that remains for training, after `reserved_seconds` for other phases."""
        remaining_seconds = _PLANNED_FRACTION * self.seconds - self.get_elapsed_seconds() - reserved_seconds
        return max(remaining_seconds, _MIN_TRAINING_FRACTION * self.seconds - trained_seconds)


class EpochScheduler:
    """Chooses the number of epochs that ends a run on time, from the measured `durations`."""

    def __init__(self, budget: TimeBudget, durations: PhaseDurations, config: Config) -> None:
        self._budget = budget
        self._durations = durations
        self._max_epochs = get_max_epochs(config)
        self._seconds_per_step_history: list[float] = []
        self._training_start = 0.0
        self._last_check = 0.0

    def count_affordable_epochs(self, schedule: Schedule) -> float:
        """Returns how many epochs fit the budget, before the first step."""
        seconds = self._budget.get_training_seconds_left(self._estimate_overhead_seconds(schedule.config))
        return seconds / self._durations.estimate_epoch_seconds(schedule)

    def set_initial_epochs(self, schedule: Schedule) -> tuple[Schedule, str]:
        """Returns the schedule with the affordable epochs, unless they are overridden, and a summary of the plan."""
        affordable_epochs = self.count_affordable_epochs(schedule)
        has_fixed_epochs = "total_epoch" in schedule.config.overrides
        if not has_fixed_epochs:
            schedule = self._set_epochs(schedule, affordable_epochs)
        config = schedule.config

        epochs = schedule.last_step / schedule.steps_per_epoch
        seconds = self._budget.get_elapsed_seconds() + self._estimate_overhead_seconds(config)
        seconds += epochs * self._durations.estimate_epoch_seconds(schedule)
        summary = f"about {datetime.timedelta(seconds=round(seconds))} for --minutes={self._budget.minutes:g}"
        if seconds > self._budget.seconds:
            cause = "--total_epoch" if has_fixed_epochs else "start-up, tokenizing and testing"
            summary += f", which is too little for {cause}"
        if has_fixed_epochs or schedule.last_step == config.max_steps:
            return schedule, summary
        if config.total_epoch < 1:
            summary += f"; there is time to train on {100 * config.total_epoch:.3g}% of the training split"
        elif self._max_epochs < affordable_epochs:
            reason = "since more epochs would not help" if can_extend_epochs(config) else "at the preset's last epoch"
            summary += f"; it ends early, {reason}"
        return schedule, summary

    def update_schedule(self, schedule: Schedule, step: int, step_count: int, seconds: float) -> Schedule:
        """Records that the `step_count` steps before `step` took `seconds`.

        Returns `schedule` itself, or a schedule with other epochs if the machine's speed has changed.
        """
        now = self._budget.get_elapsed_seconds()
        history = self._seconds_per_step_history
        if not history:
            self._training_start = now - seconds
            self._last_check = self._training_start
        # Validation is excluded from the history, since its first call is slow on any machine.
        history.append(seconds / step_count)
        if step >= schedule.last_step or now - self._last_check < _CHECK_INTERVAL_FRACTION * self._budget.seconds:
            return schedule
        self._last_check = now

        # The median of the recent half tracks a lasting change of speed, and ignores a pause.
        durations = self._durations.rescale_to_step(statistics.median(history[len(history) // 2 :]))
        new_schedule = self._fit_remaining_steps(schedule, durations, step, now - self._training_start)
        if new_schedule.last_step <= step or new_schedule.last_step == schedule.last_step:
            return schedule
        config = schedule.config
        history_text = append_plan(config.schedule_history, EarlierPlan(step, config.total_epoch, config.schedule))
        return dataclasses.replace(new_schedule, config=new_schedule.config.apply_plan(schedule_history=history_text))

    def _fit_remaining_steps(
        self, schedule: Schedule, durations: PhaseDurations, step: int, trained_seconds: float
    ) -> Schedule:
        reserved_seconds = durations.estimate_final_seconds(schedule.config)
        if step < schedule.steps_per_epoch:
            reserved_seconds += durations.estimate_first_sample_seconds()
        seconds_left = self._budget.get_training_seconds_left(reserved_seconds, trained_seconds)
        seconds_per_step = durations.estimate_epoch_seconds(schedule) / schedule.steps_per_epoch
        steps_left = schedule.last_step - step
        if abs(steps_left * seconds_per_step - seconds_left) <= _TOLERANCE_FRACTION * self._budget.seconds:
            return schedule
        # Keep half of the remaining steps even after a long pause, so that the learning rate can decay.
        steps_left_in_budget = max(seconds_left / seconds_per_step, steps_left / 2)
        return self._set_epochs(schedule, (step + steps_left_in_budget) / schedule.steps_per_epoch)

    def _estimate_overhead_seconds(self, config: Config) -> float:
        """Returns the time outside the epochs, including the validation before fine-tuning's first step."""
        seconds = self._durations.estimate_first_sample_seconds() + self._durations.estimate_final_seconds(config)
        return seconds + self._durations.validation if config.init_from else seconds

    def _set_epochs(self, schedule: Schedule, epochs: float) -> Schedule:
        epochs = min(float(f"{epochs:.3g}"), self._max_epochs)
        config = schedule.config.apply_plan(total_epoch=epochs)
        if epochs < self._max_epochs:
            # A truncated staircase would end at a high learning rate.
            config = config.apply_plan(schedule="linear")
        return dataclasses.replace(schedule, config=config)


class TimedPlan(NamedTuple):
    config: Config
    loop: TrainingLoop
    epoch_scheduler: EpochScheduler | None  # None if the user overrides --total_epoch.
    summary: str


def plan_timed_run(
    budget: TimeBudget, config: Config, corpus: Corpus, planner: Planner, build_loop: Callable[[Config], TrainingLoop]
) -> TimedPlan:
    """Builds and profiles a model for the estimated throughput, and rebuilds it once if the estimate was far off."""
    initial_config = _plan_from_matmul_throughput(budget, config, corpus, planner)
    profiling_seconds = min(_PROFILING_FRACTION * budget.seconds, _MAX_PROFILING_SECONDS)
    build_start = budget.get_elapsed_seconds()
    loop = build_loop(initial_config)
    durations = profile_phases(loop, corpus, profiling_seconds)
    schedule = Schedule(initial_config, loop.batches.steps_per_epoch)
    scheduler = EpochScheduler(budget, durations, initial_config)

    affordable_epochs = scheduler.count_affordable_epochs(schedule)
    revised_config = planner.plan_for_budget(config, affordable_epochs * planner.count_macs_per_epoch(initial_config))
    has_fixed_epochs = "total_epoch" in config.overrides
    if has_fixed_epochs:
        keeps_model = affordable_epochs >= initial_config.total_epoch
    else:
        rebuild_fraction = (budget.get_elapsed_seconds() - build_start) / budget.seconds
        keeps_model = _should_keep_model(initial_config, affordable_epochs, rebuild_fraction)
    if not keeps_model and revised_config != initial_config:
        del loop  # Two models may not fit in memory.
        loop = build_loop(revised_config)
        # The second compilation hits caches, so it would underestimate the export.
        durations = profile_phases(loop, corpus, profiling_seconds)._replace(compilation=durations.compilation)
        schedule = Schedule(revised_config, loop.batches.steps_per_epoch)
        scheduler = EpochScheduler(budget, durations, revised_config)

    schedule, summary = scheduler.set_initial_epochs(schedule)
    return TimedPlan(schedule.config, loop, None if has_fixed_epochs else scheduler, summary)


def _plan_from_matmul_throughput(budget: TimeBudget, config: Config, corpus: Corpus, planner: Planner) -> Config:
    macs_per_second = estimate_budget_macs_per_second(config.precision)
    seconds = budget.get_training_seconds_left(_DEFAULT_OVERHEAD_SECONDS)
    rough_config = planner.plan_for_budget(config, macs_per_second * seconds)

    # Large held-out splits take significant time: one forward pass each, in float32.
    held_out_fraction = (len(corpus.ids["valid"]) + len(corpus.ids["test"])) / planner.corpus_size
    evaluation_macs = held_out_fraction * planner.count_macs_per_epoch(rough_config) / TRAINING_TO_FORWARD_MAC_RATIO
    evaluation_seconds = evaluation_macs / estimate_budget_macs_per_second("float32")
    seconds = budget.get_training_seconds_left(_DEFAULT_OVERHEAD_SECONDS + evaluation_seconds)
    return planner.plan_for_budget(config, macs_per_second * seconds)


def _should_keep_model(config: Config, affordable_epochs: float, rebuild_fraction: float) -> bool:
    """Returns whether the epoch estimate is too close to be worth a rebuild costing `rebuild_fraction` of the budget.

    The estimate may be off by 2× for each 10% of --minutes that a rebuild costs, or 4× for a run without dropout.
    """
    fewer_epochs, more_epochs = sorted([config.total_epoch, min(affordable_epochs, get_max_epochs(config))])
    uses_dropout = more_epochs > EPOCHS_WITHOUT_DROPOUT
    tolerated_ratio = _TOLERATED_EPOCH_RATIO if uses_dropout else _TOLERATED_EPOCH_RATIO_WITHOUT_DROPOUT
    return math.log(more_epochs / fewer_epochs, tolerated_ratio) <= rebuild_fraction / _REFERENCE_REBUILD_FRACTION
