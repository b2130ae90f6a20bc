"""Keeps users' text from acting as terminal commands."""

import re

# C0 and C1 controls other than tab and line feed, and the surrogates that stand for undecodable bytes.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Writes each control character as a Python escape sequence, such as \\x1b."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
