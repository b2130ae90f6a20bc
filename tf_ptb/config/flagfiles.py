"""Parses flags from a command line or a flagfile. No other module uses absl.flags."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from absl import flags

from tf_ptb.config.field_specs import FieldSpecs
from tf_ptb.errors import UsageError

_FLAG_DEFINERS: dict[type, Callable[..., Any]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}
# Other toolkits' names for each flag. They are not accepted, but the error names the right flag.
_COMMON_NAMES = {
    "total_epoch": "epochs epoch num_epochs n_epochs max_epochs num_train_epochs",
    "learning_rate": "lr",
    "keep_prob": "dropout dropout_rate",
    "num_steps": "bptt seq_len seq_length sequence_length block_size",
    "max_steps": "steps max_iters",
    "max_grad_norm": "clip grad_clip clip_norm",
    "hidden_size": "nhid hidden hidden_dim units",
    "embedding_size": "emsize embedding_dim",
    "num_layers": "nlayers layers n_layer",
    "tie_weights": "tied",
    "batch_size": "batch",
    "data_path": "data input corpus dataset train_file file",
    "save_path": "save output out output_dir out_dir resume",
    "model": "preset",
    "max_tokens": "length max_length max_new_tokens words",
    "num_samples": "n samples num_return_sequences",
    "beam_size": "beams num_beams beam_width",
    "prompt": "text prefix context",
    "context": "prompt prefix",
    "lm_weight": "alpha weight lm_scale",
    "word_bonus": "beta",
}


def parse_flags(argv: Iterable[str], specs: FieldSpecs) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional arguments in `argv`, and the values of the flags that it sets."""
    # A private registry excludes the flags that absl and TensorFlow define globally.
    registry = flags.FlagValues()
    for name, (value_type, spec) in specs.items():
        _FLAG_DEFINERS[value_type](name, None, spec.help, flag_values=registry)
    try:
        _, *positionals = registry(["", *_expand_flagfiles(argv)])
    except flags.Error as error:
        if isinstance(error, flags.UnrecognizedFlagError) and (flag := _find_intended_flag(error.flagname, specs)):
            raise UsageError(f"Unknown flag --{error.flagname}. Use --{flag}: {specs[flag][1].help}") from None
        raise UsageError(f"{str(error).strip().rstrip('.? ')}. See --help.") from None
    return positionals, {name: registry[name].value for name in specs if registry[name].present}


def _find_intended_flag(unknown_name: str, specs: FieldSpecs) -> str | None:
    name = unknown_name.replace("-", "_")
    return next((flag for flag in specs if name in [flag, *_COMMON_NAMES.get(flag, "").split()]), None)


def _expand_flagfiles(argv: Iterable[str], include_stack: tuple[Path, ...] = ()) -> Iterator[str]:
    """Replaces each --flagfile by its lines. absl would use the locale's encoding, and keep a byte-order mark."""
    arguments = iter(argv)
    for argument in arguments:
        flag, equals_sign, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value if equals_sign else next(arguments, "")).expanduser()
        if path.resolve() in include_stack:
            raise UsageError(f"--flagfile={path} includes itself.")
        try:
            lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read --flagfile={path} as UTF-8 text ({error}).") from None
        flag_lines = (line for line in lines if line and not line.startswith(("#", "//")))
        yield from _expand_flagfiles(flag_lines, (*include_stack, path.resolve()))
