"""Regenerates the tables of flags.md from the commands' field specs: python docs/generate_flags.py"""

import re
from pathlib import Path

from tf_ptb import Config
from tf_ptb.__main__ import load_command
from tf_ptb.config.field_specs import UNSET

PAGE = Path(__file__).with_name("flags.md")
# Matches a command's heading, its introduction, and its table.
SECTION_PATTERN = re.compile(r"(?m)^(## (\w+)\n\n(?:(?!\||## ).*\n)*)(?:\| flag .*\n)(?:\|.*\n)*")


def format_table(command: str) -> str:
    rows = ["| flag | default | values | meaning |", "|---|---|---|---|"]
    for name, (value_type, spec) in load_command(command).flags.items():
        default = getattr(Config(), name) if spec.default is UNSET else spec.default
        if value_type is bool:
            default = str(default).lower()
        values = ", ".join(f"`{choice}`" for choice in spec.choices) or spec.range_description
        meaning = re.sub(r"(<\w+>|--\w+(?:=\w+)?|\\n)", r"`\1`", spec.help)
        rows.append(f"| `--{name}` | {'' if default in (None, '') else f'`{default}`'} | {values} | {meaning} |")
    return "\n".join(rows) + "\n"


def render_page(text: str) -> str:
    return SECTION_PATTERN.sub(lambda section: section[1] + format_table(section[2]), text)


if __name__ == "__main__":
    PAGE.write_text(render_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
