"""Autocomplete: suggests whole words that complete a prompt's partial last word, or that follow the prompt."""

import bisect
import re
import unicodedata
from typing import NamedTuple

from tf_ptb.inference.scoring import Scorer, State
from tf_ptb.inference.word_search import SubwordSearch, VocabularySearch
from tf_ptb.text.tokenizers.base import CJK
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.word_boundaries import find_last_word_start, needs_space_before_word

# A prompt is prefilled in segments of about 50 characters that end at word boundaries. Each final state is cached.
_SEGMENT_PATTERN = re.compile(rf"(?s).{{48}}.*?(?:[^\s](?=[ \t\n])|[{CJK}](?=[{CJK}])(?![\u3099\u309a]))")
# The `words` tokenizer splits only at whitespace, in any script.
_SPACED_SEGMENT_PATTERN = re.compile(r"(?s).{48}.*?[^\s](?=[ \t\n])")
# An initialism such as "U.S." is one token of a word-level vocabulary.
_INITIALISM_PATTERN = re.compile(r"\b(?:[A-Za-z]\.)+\Z")
_MAX_INITIALISM_LENGTH = 20


class Suggestion(NamedTuple):
    word: str
    probability: float  # Conditioned on the preceding text and on the typed prefix of the word.


class _PrefixCache(NamedTuple):
    """The states computed for the most recent context."""

    text: str
    offsets: list[int]  # 0, then the end offset of each segment of `text`.
    states: list[State]  # The state at each offset.
    final_state: State  # The state at the end of `text`.


class Suggester:
    """Suggests words. It caches the last prompt's states, so a keystroke's cost is independent of the prompt length."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        bundle = scorer.bundle
        self._search = (
            SubwordSearch(bundle) if isinstance(bundle.tokenizer, SubwordTokenizer) else VocabularySearch(bundle)
        )
        self._segment_pattern = _SPACED_SEGMENT_PATTERN if bundle.tokenizer.name == "words" else _SEGMENT_PATTERN
        self._cache = _PrefixCache("", [0], [scorer.initial_state], scorer.initial_state)

    def suggest_words(self, prompt: str, top_k: int) -> list[Suggestion]:
        """Returns up to `top_k` suggestions for the end of `prompt`, most probable first."""
        context, prefix = self._split_prompt(prompt)
        prefix = unicodedata.normalize("NFC", prefix)
        folded_prefix = self._scorer.joiner.folding.apply_steps(prefix)
        completions = self._search.find_words(self._compute_state(context), folded_prefix, top_k)
        # The suggestion keeps the characters that were typed.
        return [Suggestion(prefix + word[len(folded_prefix) :], probability) for word, probability in completions]

    def _split_prompt(self, prompt: str) -> tuple[str, str]:
        """Splits `prompt` into the context and the prefix of the word to complete, which may be empty."""
        word_start = find_last_word_start(prompt)
        if word_start < len(prompt) and isinstance(self._search, VocabularySearch):
            initialism = _INITIALISM_PATTERN.search(prompt, max(word_start - _MAX_INITIALISM_LENGTH, 0), word_start)
            if initialism:
                word_start = initialism.start()
        context = prompt[:word_start]
        prefix = prompt[word_start:]
        if not prefix and needs_space_before_word(context):
            context += " "
        return context, prefix

    def _compute_state(self, text: str) -> State:
        """Returns the state after `text`, resuming from the longest cached prefix."""
        cache = self._cache  # For thread safety, the cache is read once and replaced atomically.
        if text == cache.text:
            return cache.final_state

        def is_segment_stale(end_offset: int) -> bool:
            # A segment's boundary also depends on the character after it.
            return not text.startswith(cache.text[: end_offset + 1])

        valid_count = bisect.bisect_left(cache.offsets, True, lo=1, key=is_segment_stale)
        offsets = cache.offsets[:valid_count]
        segment_states = cache.states[:valid_count]
        while segment := self._segment_pattern.match(text, offsets[-1]):
            offsets.append(segment.end())
            segment_states += self._scorer.prefill_contexts([segment[0]], segment_states[-1:])
        (final_state,) = self._scorer.prefill_contexts([text[offsets[-1] :]], segment_states[-1:])
        self._cache = _PrefixCache(text, offsets, segment_states, final_state)
        return final_state
