"""A command's definition, the parsing of its arguments, and its help."""

import dataclasses
import glob
import inspect
import os
import shutil
import textwrap
from collections.abc import Callable
from typing import Any

from tf_ptb.config import flagfiles
from tf_ptb.config.field_specs import FieldSpec, FieldSpecs
from tf_ptb.errors import UsageError
from tf_ptb.utils import paths

_MAX_HELP_WIDTH = 100
_HELP_INDENT = " " * 6


def describe_spec_default(name: str, spec: FieldSpec) -> str:
    return "" if spec.default in (None, "") or spec.default is False else f"Default: {str(spec.default).lower()}."


@dataclasses.dataclass(frozen=True)
class Command:
    name: str
    positional_usage: str  # Such as "RUN [FILE]" or "RUN...".
    main: Callable[..., None]  # Takes the positional arguments and the flags that are set. Its docstring is the help.
    flags: FieldSpecs
    example: str  # The arguments.
    text_usage: str = ""  # How to pass a text that was given as an argument; formatted with program, run and text.
    headings: dict[str, str] = dataclasses.field(default_factory=dict)  # By the first flag of each group.
    describe_default: Callable[[str, FieldSpec], str] = describe_spec_default

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.main) or "").partition("\n")[0]

    def parse_arguments(self, program: str, argv: list[str]) -> tuple[list[str], dict[str, Any]]:
        """Returns the positional arguments and the flag overrides in `argv`."""
        arguments, overrides = flagfiles.parse_flags(argv, self.flags)
        names = self.positional_usage.split()
        has_too_many = len(arguments) > len(names) and not self.positional_usage.endswith("...")
        if self.text_usage and (has_too_many or any(map(_is_sentence, arguments))):
            has_run = names and not _is_sentence(arguments[0])
            run = paths.quote_for_shell(arguments[0]) if has_run else "RUN"
            text = paths.quote_for_shell(" ".join(arguments[1:] if has_run else arguments))
            usage = self.text_usage.format(program=program, run=run, text=text)
            problem = "is not a valid argument" if has_too_many else "is not a file or directory"
            raise UsageError(f"{text} {problem}. Did you mean: {usage}")
        if has_too_many or len(arguments) < sum("[" not in name for name in names):
            actual = " ".join(map(paths.quote_for_shell, arguments)) or "none"
            raise UsageError(
                f"{program} expected the arguments {self.positional_usage}, got {actual}. "
                f"Example: {program} {self.example}"
            )
        return arguments, overrides

    def format_help(self, program: str) -> str:
        width = min(shutil.get_terminal_size().columns, _MAX_HELP_WIDTH)
        usage = f"{program} {self.positional_usage}".strip()
        lines = [f"usage: {usage} [--flag=value ...] [--flagfile=FILE]", ""]
        for paragraph in (inspect.getdoc(self.main) or "").split("\n\n"):
            lines += [textwrap.fill(paragraph, width), ""]
        lines.append(f"example: {program} {self.example}")
        headings = {next(iter(self.flags)): "Flags"} | self.headings
        for name, (value_type, spec) in self.flags.items():
            if name in headings:
                lines += ["", f"{headings[name]}:"]
            metavar = "|".join(spec.choices) or value_type.__name__.upper()
            lines.append(f"  --{name}" if value_type is bool else f"  --{name}={metavar}")
            description = f"{spec.help} {self.describe_default(name, spec)}"
            lines.append(textwrap.fill(description, width, initial_indent=_HELP_INDENT, subsequent_indent=_HELP_INDENT))
        return "\n".join(lines)


def _is_sentence(argument: str) -> bool:
    """Returns whether `argument` has several words, and neither names a file nor looks like a path."""
    is_path = os.sep in argument or os.path.lexists(argument) or glob.glob(argument)  # noqa: PTH207
    return len(argument.split()) > 1 and not is_path
