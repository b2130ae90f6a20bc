"""Warns, once per model and cause, when input differs from the training text in a way that distorts scores."""

import warnings
from collections.abc import Sequence

from tf_ptb.errors import InputWarning
from tf_ptb.text.io import records
from tf_ptb.text.vocabulary import Vocabulary

_MAX_LISTED_CHARACTERS = 20
# Shorter lines in capitals, such as headings and speakers' names, are normal in cased text.
_MIN_UPPERCASE_WORDS = 4
_CASE_SAMPLE_TOKENS = 200


class MismatchDetector:
    def __init__(self, tokenizer_name: str, vocabulary: Vocabulary) -> None:
        self._pending_checks = [records.describe_utterance_ids]
        frequent_tokens = vocabulary.tokens[:_CASE_SAMPLE_TOKENS]
        letters = "".join(token for token in frequent_tokens if not token.startswith("<"))
        # A character vocabulary has both cases, so weigh each letter by its frequency rank.
        lowercase_weight = sum(1 / rank for rank, letter in enumerate(letters, 1) if letter.islower())
        uppercase_weight = sum(1 / rank for rank, letter in enumerate(letters, 1) if letter.isupper())
        if tokenizer_name != "ptb" and lowercase_weight > uppercase_weight:
            self._pending_checks.append(self._describe_uppercase)
        # A word-level model reports unseen characters in its count of unknown words.
        if vocabulary.has_bytes and vocabulary.extra_symbols is not None:
            self._known_characters = {" ", "\n", *vocabulary.extra_symbols, *vocabulary.tokens}
            self._pending_checks.append(self._describe_unseen_characters)

    def check_lines(self, lines: Sequence[str]) -> None:
        """`lines` are normalized and folded."""
        for describe_mismatch in self._pending_checks:
            message = describe_mismatch(lines)
            if message:
                # The list is replaced, not changed, since other threads may be iterating over it.
                self._pending_checks = [check for check in self._pending_checks if check != describe_mismatch]
                warnings.warn(message, InputWarning, stacklevel=1)

    def _describe_uppercase(self, lines: Sequence[str]) -> str | None:
        for line in filter(str.isupper, lines):
            if sum(map(str.isupper, line.split())) >= _MIN_UPPERCASE_WORDS:
                return (
                    f"The input has text in capitals, such as {line.strip()[:40]!r}, but the model is case-sensitive "
                    "and was trained mostly on lower case, so it scores such text as improbable. Match its case."
                )
        return None

    def _describe_unseen_characters(self, lines: Sequence[str]) -> str | None:
        text = "".join(lines)
        if self._known_characters.issuperset(text):
            return None
        unseen = [char for char in dict.fromkeys(text) if char not in self._known_characters and char.isprintable()]
        if not unseen:
            return None
        listed = " ".join(unseen[:_MAX_LISTED_CHARACTERS])
        if len(unseen) > _MAX_LISTED_CHARACTERS:
            listed += f" and {len(unseen) - _MAX_LISTED_CHARACTERS:,} more"
        return f"The model was not trained on these characters, so it scores them as improbable bytes: {listed}"
