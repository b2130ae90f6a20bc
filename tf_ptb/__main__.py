"""The `tf-ptb` command, and `python -m tf_ptb`: lists the commands, or runs one."""

import difflib
import importlib
import sys

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command

_PROGRAM = "tf-ptb"
COMMAND_NAMES = ("train", "evaluate", "compare", "score", "rescore", "generate", "predict", "suggest", "export")


def load_command(name: str) -> Command:
    module_name = "tf_ptb.export.__main__" if name == "export" else f"tf_ptb.{name}"
    return importlib.import_module(module_name).COMMAND


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "help" and arguments:
        name, *arguments = [*arguments, "--help"]
    if name in COMMAND_NAMES:
        runner.run_command(load_command(name), arguments, f"{_PROGRAM} {name}")
    elif name == "--version":
        print(f"{_PROGRAM} {tf_ptb.__version__}")
    elif name in runner.HELP_FLAGS or name == "help":
        print(f"usage: {_PROGRAM} COMMAND [--flag=value ...]\n\nTrains and runs LSTM language models.\n")
        for command in map(load_command, COMMAND_NAMES):
            print(f"  {command.name:<9} {command.summary}")
        print(f"\n`{_PROGRAM} COMMAND --help` lists a command's flags, and `{_PROGRAM} --version` prints the version.")
    else:
        suggestions = difflib.get_close_matches(name, COMMAND_NAMES, n=1) or COMMAND_NAMES
        print(f"error: Unknown command {name!r}. Try: {', '.join(suggestions)}.", file=sys.stderr)
        sys.exit(runner.EXIT_USAGE_ERROR)
    sys.exit(0)


if __name__ == "__main__":
    main()
