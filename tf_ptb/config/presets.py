"""Reads the flagfiles in flags/: the presets, and the defaults for another optimizer or cell."""

from pathlib import Path
from typing import Any

from tf_ptb.config.field_specs import FieldSpecs
from tf_ptb.config.flagfiles import parse_flags

PRESETS = ("small", "medium", "large", "quick", "strong", "best", "test")

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# flags/ is inside the package in a wheel, and beside it in a checkout.
_FLAGS_DIRECTORY = _PACKAGE_DIRECTORY / "flags"
if not _FLAGS_DIRECTORY.is_dir():
    _FLAGS_DIRECTORY = _PACKAGE_DIRECTORY.parent / "flags"


def read_preset(overrides: dict[str, Any], specs: FieldSpecs) -> dict[str, Any]:
    """Returns the values of the preset that `overrides` selects: `model`, or else `quick` if `minutes` is set."""
    selection = {"model": "quick"} if overrides.get("minutes") else {}
    name = _get_choice("model", selection | overrides, specs)
    return {"model": name} | _read_flagfile(name, specs)


def apply_optimizer_defaults(
    hyperparameters: dict[str, Any], overrides: dict[str, Any], specs: FieldSpecs
) -> dict[str, Any]:
    """Adapts the learning rate and related values if `overrides` changes the optimizer or, under SGD, the cell."""
    uses_sgd = _get_choice("optimizer", hyperparameters | overrides, specs) == "sgd"
    was_tuned_for_sgd = _get_choice("optimizer", hyperparameters, specs) == "sgd"
    cell = _get_choice("cell", hyperparameters | overrides, specs)
    changes_cell = cell != _get_choice("cell", hyperparameters, specs)
    if uses_sgd != was_tuned_for_sgd:
        hyperparameters = hyperparameters | _read_flagfile("optimizer_sgd" if uses_sgd else "optimizer_adamw", specs)
    if uses_sgd and (changes_cell or not was_tuned_for_sgd):
        hyperparameters = hyperparameters | _read_flagfile(f"cell_{cell}", specs)
    return hyperparameters


def _get_choice(name: str, values: dict[str, Any], specs: FieldSpecs) -> str:
    """Returns the value of the field `name`, validated now because it becomes part of a file name."""
    _, spec = specs[name]
    return spec.validate_value(name, values.get(name, spec.default), str)


def _read_flagfile(name: str, specs: FieldSpecs) -> dict[str, Any]:
    _, values = parse_flags([f"--flagfile={_FLAGS_DIRECTORY / name}.flags"], specs)
    return values
