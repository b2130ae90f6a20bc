"""The result types for scored lines, and their HTML rendering in notebooks. This module does not import TensorFlow."""

import dataclasses
import html
from collections.abc import Iterator
from typing import NamedTuple

# A word's background color is interpolated from white at 0 bits to _SATURATED_RGB at _SATURATION_BITS or more.
_SATURATION_BITS = 24
_SATURATED_RGB = (255, 80, 40)
_MAX_CHANNEL_VALUE = 255
_MAX_NOTEBOOK_SCORES = 200


class Word(NamedTuple):
    """One word of a scored line."""

    word: str  # The surface form: line[start:end].
    start: int
    end: int
    bits: float  # The surprisal of the word and of the whitespace before it.
    unknown: bool


@dataclasses.dataclass(frozen=True)
class Score:
    """The log-probability of one line, and the metrics derived from it."""

    line: int  # The 1-based line number, counting blank lines.
    text: str
    log_prob: float  # In nats. Includes `spelling_log_prob`.
    tokens: int  # The token count, including the final <eos>.
    unknown: int  # The number of tokens that were scored as <unk>.
    perplexity: float
    spelling_log_prob: float  # Of the out-of-vocabulary words, under the byte-bigram model.
    bits_per_byte: float
    token_log_probs: list[tuple[str, float]] | None = None
    token_unknown: list[bool] | None = None
    words: list[Word] | None = None

    def split_text(self) -> Iterator[tuple[str, Word | None]]:
        """Yields the consecutive substrings of `text`, each with its `Word`, or with None if it is between words."""
        previous_end = 0
        for word in self.words or []:
            yield self.text[previous_end : word.start], None
            yield word.word, word
            previous_end = word.end
        yield self.text[previous_end:], None

    def _repr_html_(self) -> str:
        spans = "".join(_render_word(text, word) if word else html.escape(text) for text, word in self.split_text())
        # Notebooks do not parse dollar signs as math inside <pre>.
        return (
            f'<pre style="white-space: pre-wrap">{spans}  <small>{self.bits_per_byte:.2f} bits per byte</small></pre>'
        )


class Scores(list[Score]):
    """A list of `Score` that renders as HTML in a notebook."""

    def _repr_html_(self) -> str:
        markup = "".join(score._repr_html_() for score in self[:_MAX_NOTEBOOK_SCORES])
        omitted_count = len(self) - _MAX_NOTEBOOK_SCORES
        if omitted_count > 0:
            markup += f"<p>and {omitted_count:,} more</p>"
        return markup


def get_surprisal_color(word: Word) -> tuple[int, int, int]:
    """Returns an RGB background color for black text, from white at low surprisal to red at high surprisal."""
    saturation = min(word.bits / _SATURATION_BITS, 1)
    red, green, blue = (
        round(_MAX_CHANNEL_VALUE - (_MAX_CHANNEL_VALUE - channel) * saturation) for channel in _SATURATED_RGB
    )
    return red, green, blue


def _render_word(text: str, word: Word) -> str:
    """Returns an HTML span of `text`, colored by surprisal and underlined if `word` is out of vocabulary."""
    style = f"color: black; background: rgb{get_surprisal_color(word)}"
    if word.unknown:
        style += "; text-decoration: underline"
    return f'<span style="{style}" title="{word.bits:.1f} bits">{html.escape(text)}</span>'
