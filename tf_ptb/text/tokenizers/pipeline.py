"""Text rules as data: a pipeline of RE2 rewrites and named operations, and its interpreter for Python strings.

export/saved_model/string_ops.py interprets the same pipelines in TensorFlow, and manifest.json lists their steps.
"""

import enum
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import re2

from tf_ptb.utils.memo import Memo


class Rewrite(NamedTuple):
    """Replaces every match of `pattern`, which must not match the empty string."""

    pattern: str
    replacement: str  # \0 is the match, \1 to \9 are its groups, and \\ is a backslash.
    # The rule matches no space and looks past none, so its result can be memoized per space-separated word.
    is_word_local: bool = False


class Operation(enum.StrEnum):
    NFC = "NFC"
    NFD = "NFD"
    LOWERCASE = "lowercase"
    END_LINE = "end_line"  # Appends a line feed, unless the text ends in one.


type Step = Rewrite | Operation

_OPERATIONS: dict[Operation, Callable[[str], str]] = {
    Operation.NFC: functools.partial(unicodedata.normalize, "NFC"),
    Operation.NFD: functools.partial(unicodedata.normalize, "NFD"),
    Operation.LOWERCASE: str.lower,
    Operation.END_LINE: lambda text: text if text.endswith("\n") else text + "\n",
}


class Pipeline:
    """A sequence of steps. Its patterns are compiled on first use, which keeps start-up fast."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    def __repr__(self) -> str:
        return f"Pipeline{self.steps!r}"

    def apply_steps(self, text: str) -> str:
        """Runs the steps. A rewrite turns a lone surrogate, which UTF-8 cannot encode, into a question mark."""
        for stage in self._stages:
            text = stage(text)
        return text

    @functools.cached_property
    def _stages(self) -> list[Callable[[str], str]]:
        stages: list[Callable[[str], str]] = []
        for _, group in itertools.groupby(
            self.steps, lambda step: isinstance(step, Rewrite) and not step.is_word_local
        ):
            steps = list(group)
            rewrites = [step for step in steps if isinstance(step, Rewrite) and not step.is_word_local]
            if rewrites:
                stages.append(_RewriteSet(rewrites).apply_rewrites)
            else:
                stages += [_OPERATIONS[step] if isinstance(step, Operation) else _memoize_words(step) for step in steps]
        return stages


class _RewriteSet:
    """Consecutive rewrites. One scan finds those that match, since the library's `sub` is a slow Python loop."""

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._rewrites = rewrites
        self._patterns = re2.Set.SearchSet()
        for rewrite in rewrites:
            self._patterns.Add(rewrite.pattern)
        self._patterns.Compile()

    def apply_rewrites(self, text: str) -> str:
        data = text.encode("utf-8", "replace")
        next_index = 0
        while matching_indices := self._patterns.Match(data):
            pending_indices = [index for index in matching_indices if index >= next_index]
            if not pending_indices:
                break
            index = min(pending_indices)
            data = _compile_rewrite(self._rewrites[index])(data)
            next_index = index + 1
            if next_index == len(self._rewrites):
                break
        return data.decode()


@functools.cache
def _compile_rewrite(rewrite: Rewrite) -> Callable[[bytes], bytes]:
    """Returns a function that applies `rewrite` to UTF-8 bytes, on which the library is twice as fast as on strings."""
    pattern = rewrite.pattern.encode()
    # Even parts are literal text, and odd parts are what follows a backslash.
    parts = re.split(rb"\\(.)", rewrite.replacement.encode())
    template = [int(part) if index % 2 and part.isdigit() else part for index, part in enumerate(parts) if part]
    if len(parts) == 1 and re.escape(pattern).replace(b"\\ ", b" ").replace(b"\\\n", b"\n") == pattern:
        return lambda data: data.replace(pattern, parts[0])

    def expand_template(match: re.Match[bytes]) -> bytes:
        return b"".join([(match[part] or b"") if isinstance(part, int) else part for part in template])

    return functools.partial(re2.compile(pattern).sub, expand_template)


def _memoize_words(rewrite: Rewrite) -> Callable[[str], str]:
    memo = Memo[str, str](lambda word: _compile_rewrite(rewrite)(word.encode()).decode())
    return lambda text: " ".join(map(memo.__getitem__, text.split(" ")))
