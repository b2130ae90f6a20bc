"""Dataclass fields that carry their help text, limits and policy, for the API and the flags alike."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any, Self, get_args

from tf_ptb.errors import UsageError

_ACCEPTED_TYPES: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, str: (str, os.PathLike), bool: bool}


class _Sentinel(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return self.name


UNSET: Any = _Sentinel.UNSET


class FineTuning(enum.Enum):
    """How a fine-tuning run treats the source run's value of a field."""

    INHERITED = enum.auto()  # It is the default, and a flag overrides it.
    FIXED = enum.auto()  # The weights depend on it, so a different flag value is an error.
    IGNORED = enum.auto()


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """The help text, default, valid values and policy of one configuration field or flag."""

    help: str
    default: Any = UNSET
    choices: Sequence[str] = ()
    above: float = -math.inf
    at_least: float = -math.inf
    at_most: float = math.inf
    mutable_on_resume: bool = False
    fine_tuning: FineTuning = FineTuning.INHERITED
    per_worker: bool = False  # Workers of one cluster may have different values.
    is_path: bool = False
    is_planned: bool = False  # --minutes chooses it for the corpus and the budget.

    @property
    def range_description(self) -> str:
        """The numeric limits in words, such as "above 0 and at most 1"."""
        bounds = {"above": self.above, "at least": self.at_least, "at most": self.at_most}
        return " and ".join(f"{relation} {bound:,}" for relation, bound in bounds.items() if math.isfinite(bound))

    def is_in_range(self, value: Any) -> Any:
        """Returns whether `value`, a number or a tensor, is finite and within the limits."""
        return (value > self.above) & (value >= self.at_least) & (value <= self.at_most) & (value < math.inf)

    def validate_value(self, name: str, value: Any, value_type: type) -> Any:
        """Returns `value` converted to `value_type`, or raises a UsageError that names the flag `name`."""
        if not isinstance(value, _ACCEPTED_TYPES[value_type]):
            raise UsageError(f"--{name}={value!r} is not allowed: it must be of type {value_type.__name__}.")
        value = value_type(value)
        if self.choices and value not in self.choices:
            raise UsageError(f"--{name}={value} is not allowed: it must be one of {', '.join(self.choices)}.")
        if value_type is not str and not self.is_in_range(value):
            raise UsageError(f"--{name}={value} is not allowed: it must be a number {self.range_description}.")
        return value


# Maps a field's name to its value type and its spec.
type FieldSpecs = dict[str, tuple[Any, FieldSpec]]


def define_field(help: str, default: Any = UNSET, **options: Any) -> Any:
    """Returns a dataclass field that is UNSET unless the caller passes it, which marks it as an override."""
    return dataclasses.field(default=UNSET, metadata={"spec": FieldSpec(help, default, **options)})


def get_field_specs(config_class: Any) -> FieldSpecs:
    """Returns the value type (the first member of a union) and the spec of each field."""
    specs = {}
    for field in dataclasses.fields(config_class):
        if "spec" in field.metadata:
            union_members = get_args(field.type)
            specs[field.name] = (union_members[0] if union_members else field.type, field.metadata["spec"])
    return specs


def to_dict(config: Any) -> dict[str, Any]:
    """Returns the fields of `config` that are set."""
    values = {name: getattr(config, name) for name in get_field_specs(config)}
    return {name: value for name, value in values.items() if value is not UNSET}


class ValidatedConfig:
    """Base class of a frozen dataclass whose fields are validated, and take their defaults if unset."""

    def __post_init__(self) -> None:
        self._assign_fields(to_dict(self))

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Returns this class's subset of the fields of `config`."""
        return cls(**{name: getattr(config, name) for name in get_field_specs(cls)})

    def _assign_fields(self, values: dict[str, Any]) -> None:
        """Validates and sets every field, from `values` or else from its default."""
        for name, (value_type, spec) in get_field_specs(self).items():
            value = values.get(name, spec.default)
            is_optional = spec.default is None
            if value is not None or not is_optional:
                value = spec.validate_value(name, value, value_type)
            object.__setattr__(self, name, value)
