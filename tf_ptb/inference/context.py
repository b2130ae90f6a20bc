"""Joins a text to the context before it, so that P(a b) = P(a) × P(b | a). The SavedModel runs these functions too.

Only a context's *suffix* matters for that: its last character and any trailing spaces. Those spaces are not yet
tokenized, since they belong to the token of the word that follows.
"""

from typing import Any

from tf_ptb.text.normalization import LINE_PIPELINES, SPEECH_LINE_START, SPEECH_SPACING
from tf_ptb.text.tokenizers.base import EOS, NORMALIZATION
from tf_ptb.text.tokenizers.pipeline import Operation, Pipeline, Rewrite, Step
from tf_ptb.text.tokenizers.string_ops import StringOps, Text
from tf_ptb.text.typography import build_folding
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.text.word_boundaries import UNSPACED_PAIR_PATTERN

_TWO_NON_SPACES = r"[^\s\pZ]{2}"
_LINE_START = r"\n? *"
_END_LINE = Pipeline(Operation.END_LINE)
_STRIP_TRAILING_SPACES = Pipeline(Rewrite(r"[ \t]+(\n?)$", r"\1"))
_KEEP_SPACES = Pipeline(Rewrite(r"[^ \t]", "", is_word_local=True))
_KEEP_SUFFIX = Pipeline(Rewrite(r"(?s)^.*([^ \t][ \t]*)$", r"\1"))


class ContextJoiner:
    """Prepares texts for the tokenizer of a model with `vocabulary`."""

    def __init__(self, tokenizer_name: str, vocabulary: Vocabulary) -> None:
        self.folding = build_folding(tokenizer_name, vocabulary)
        self._is_speech = vocabulary.text_normalization == "speech"
        # For a text that starts a line, such as a prompt.
        self.line_folding = LINE_PIPELINES["speech"] if self._is_speech else self.folding
        # Other toolkits' sentence markers are treated as line boundaries, unless the model knows them as words.
        knows_markers = "<s>" in vocabulary.ids
        self.start_markers = [] if knows_markers else ["<s>"]
        self.end_markers = [EOS] if knows_markers else ["</s>", EOS]
        self._preparation = Pipeline(
            *NORMALIZATION.steps,
            *(Rewrite(rf"^\s*{marker}(\s+|$)", "") for marker in self.start_markers),
            Rewrite(rf"(^|\s+)({'|'.join(self.end_markers)})\s*$", "\n"),
            *self.folding.steps,
        )

    @property
    def line_steps(self) -> list[Step]:
        """What `join_with_context` does to a whole line that has no context."""
        speech_steps = [*SPEECH_SPACING.steps, *SPEECH_LINE_START.steps] if self._is_speech else []
        return [*self._preparation.steps, *_END_LINE.steps, *speech_steps, *_STRIP_TRAILING_SPACES.steps]

    def prepare_text(self, ops: StringOps, text: Text, eos: Any) -> Text:
        """Normalizes and folds `text` and, if the boolean `eos` is set, ends its line."""
        text = ops.apply_pipeline(text, self._preparation)
        return ops.where(eos, ops.apply_pipeline(text, _END_LINE), text)

    def join_with_context(self, ops: StringOps, suffix: Text, prepared_text: Text, is_exact: bool = False) -> Text:
        """Returns the text to tokenize after a context that ends in `suffix`. Unless `is_exact`, it may add a space."""
        separator = ops.apply_pipeline(suffix, _KEEP_SPACES)
        if not is_exact:
            boundary = suffix + ops.get_first_character(prepared_text)
            word_separator = ops.where(ops.is_full_match(boundary, UNSPACED_PAIR_PATTERN), "", " ")
            separator = ops.where(ops.is_full_match(boundary, _TWO_NON_SPACES), word_separator, separator)
        text = separator + prepared_text
        if self._is_speech:
            text = ops.apply_pipeline(text, SPEECH_SPACING)
            text = ops.where(ops.is_full_match(suffix, _LINE_START), ops.apply_pipeline(text, SPEECH_LINE_START), text)
        return ops.apply_pipeline(text, _STRIP_TRAILING_SPACES)

    def get_next_suffix(self, ops: StringOps, suffix: Text, prepared_text: Text) -> Text:
        return ops.apply_pipeline(suffix + prepared_text, _KEEP_SUFFIX)
