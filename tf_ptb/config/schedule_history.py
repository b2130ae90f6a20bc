"""The format of --schedule_history, in which a --minutes run records the plans that it replaced."""

import math
from typing import NamedTuple

from tf_ptb.errors import UsageError

SCHEDULES = ("staircase", "linear")


class EarlierPlan(NamedTuple):
    end_step: int  # The first step that no longer follows this plan.
    total_epoch: float
    schedule: str


def parse_schedule_history(history: str) -> list[EarlierPlan]:
    plans: list[EarlierPlan] = []
    try:
        for entry in filter(None, history.split(",")):
            end_step, total_epoch, schedule = entry.split(":")
            plan = EarlierPlan(int(end_step), float(total_epoch), schedule)
            previous_step = plans[-1].end_step if plans else 0
            if plan.end_step <= previous_step or not 0 < plan.total_epoch < math.inf or schedule not in SCHEDULES:
                raise ValueError(entry)
            plans.append(plan)
    except ValueError:
        raise UsageError(
            f"--schedule_history={history} is not allowed: it must be comma-separated STEP:EPOCHS:SCHEDULE entries "
            "with increasing steps, such as 120:3.5:linear."
        ) from None
    return plans


def append_plan(history: str, plan: EarlierPlan) -> str:
    return ",".join(":".join(map(str, entry)) for entry in [*parse_schedule_history(history), plan])
