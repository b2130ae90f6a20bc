"""Attributes a line's surprisal to the surface forms of its words.

A subword model marks a word's end only by starting the next token with a space. So each word is charged for the
probability that it ends, and the next word is credited with it (Oh and Schuler, 2024; Pimentel and Meister, 2024).
"""

import difflib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.prefix_tree import run_sequences
from tf_ptb.inference.results import Word
from tf_ptb.text.tokenizers.base import EOS
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.word_boundaries import WORD_REGEX, is_word_delimiter
from tf_ptb.utils.memo import Memo

_MIN_PROBABILITY = np.finfo(np.float32).tiny


class WordScorer:
    def __init__(self, bundle: ModelBundle) -> None:
        self._bundle = bundle
        tokenizer = bundle.tokenizer
        self._isolated_tokens = Memo[str, list[str]](
            lambda word: tokenizer.tokenize(bundle.joiner.folding.apply_steps(word))
        )
        self._delimiter_mask: np.ndarray | None = None  # [V]: 1 for the tokens that end the word before them.
        if isinstance(tokenizer, SubwordTokenizer):
            texts = (data.decode("utf-8", "replace") for data in tokenizer.token_bytes)
            self._delimiter_mask = np.array([is_word_delimiter(text[0]) for text in texts], np.float32)

    def compute_word_end_log_probs(
        self, sequences: Sequence[list[int]], hidden_states: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray | None]:
        """Returns, for each id of each sequence, the log-probability that a word ends after it.

        A word-level model gets None, since its tokens are whole words.
        """
        mask = self._delimiter_mask
        if mask is None:
            return [None] * len(sequences)
        session = self._bundle.session

        def sum_delimiter_probabilities(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
            # einsum avoids BLAS, whose threads would compete with ONNX Runtime's.
            probabilities = np.einsum("nv,v->n", np.exp(session.compute_distributions(features)), mask)
            return np.log(np.maximum(probabilities, _MIN_PROBABILITY))[targets[:, 0]]

        # Sequences from the same state object share their prefixes.
        states_by_id = {id(state): state for state in hidden_states}
        state_indices = {state_id: index for index, state_id in enumerate(states_by_id)}
        outputs = run_sequences(
            session,
            [[*sequence, self._bundle.vocabulary.eos_id] for sequence in sequences],
            np.array(list(states_by_id.values())),
            [state_indices[id(state)] for state in hidden_states],
            return_log_probs=True,
            return_states=False,
            score_features=sum_delimiter_probabilities,
        )
        return np.split(outputs.log_probs, np.cumsum(list(map(len, sequences)))[:-1])

    def compute_word_surprisals(
        self,
        text: str,
        context_suffix: str,
        tokens: list[str],
        log_probs: np.ndarray,
        is_unknown: np.ndarray,
        end_log_probs: np.ndarray | None,
    ) -> list[Word]:
        """Sums the `log_probs` of a line's `tokens` by word. Sentence markers and a final `<eos>` are excluded."""
        matches = list(WORD_REGEX.finditer(text))
        if matches and matches[0].group() in self._bundle.joiner.start_markers:
            del matches[0]
        if matches and matches[-1].group() in self._bundle.joiner.end_markers:
            del matches[-1]
        if not matches:
            return []
        if tokens and tokens[-1] == EOS:
            tokens = tokens[:-1]
        # Each word is tokenized in isolation, with the whitespace before it, and aligned with the line's tokens.
        offsets = [0, *(match.end() for match in matches)]
        tokens_per_word = [self._isolated_tokens[text[start:end]] for start, end in itertools.pairwise(offsets)]
        token_to_word = np.array(_align_tokens_to_words(tokens_per_word, tokens), int)
        word_nll = np.bincount(token_to_word, -log_probs[: len(tokens)], len(matches))
        if end_log_probs is not None:
            # Entry 0 is the context's last word, whose end is already paid for.
            words = [context_suffix or "\n", *(match.group() for match in matches)]
            end_offsets = np.searchsorted(token_to_word, np.arange(len(words))).tolist()
            end_nll = [
                -end_log_probs[offset] if self._has_unmarked_end(word, tokens[offset : offset + 1]) else 0
                for word, offset in zip(words, end_offsets, strict=True)
            ]
            word_nll = word_nll + np.diff(end_nll)
        has_unknown = np.bincount(token_to_word, is_unknown[: len(tokens)], len(matches)) > 0
        return [
            Word(match.group(), match.start(), match.end(), bits, unknown)
            for match, bits, unknown in zip(
                matches, (word_nll / math.log(2)).tolist(), has_unknown.tolist(), strict=True
            )
        ]

    def _has_unmarked_end(self, word: str, next_tokens: list[str]) -> bool:
        """Returns whether only the token after `word`, which is absent at the end of a line, shows that it ends."""
        assert self._delimiter_mask is not None
        token_ids = self._bundle.vocabulary.ids
        return not is_word_delimiter(word[0]) and all(self._delimiter_mask[token_ids[token]] for token in next_tokens)


def _align_tokens_to_words(tokens_per_word: list[list[str]], line_tokens: list[str]) -> list[int]:
    """Returns the index of the word that each of `line_tokens` belongs to.

    `line_tokens` can differ from the concatenation of `tokens_per_word` in a few tokens, because of a space inserted
    after the context or a tokenizer rule that depends on adjacent words.
    """
    isolated_tokens = list(itertools.chain.from_iterable(tokens_per_word))
    word_indices = [word_index for word_index, word_tokens in enumerate(tokens_per_word) for _ in word_tokens]
    # What precedes the common suffix is nearly always within the first word, so the diff is cheap.
    suffix_length = _get_common_suffix_length(isolated_tokens, line_tokens)
    isolated_prefix = isolated_tokens[: len(isolated_tokens) - suffix_length]
    line_prefix = line_tokens[: len(line_tokens) - suffix_length]
    token_to_word = []
    if line_prefix:
        # Tokens inserted after the last isolated token belong to the last word.
        padded_word_indices = [*word_indices, len(tokens_per_word) - 1]
        opcodes = difflib.SequenceMatcher(None, isolated_prefix, line_prefix).get_opcodes()
        for _, isolated_start, isolated_end, line_start, line_end in opcodes:
            last_index = max(isolated_end - 1, isolated_start)
            for offset in range(line_end - line_start):
                token_to_word.append(padded_word_indices[min(isolated_start + offset, last_index)])
    return token_to_word + word_indices[len(isolated_prefix) :]


def _get_common_suffix_length(left: list[str], right: list[str]) -> int:
    for length, (left_token, right_token) in enumerate(zip(reversed(left), reversed(right), strict=False)):
        if left_token != right_token:
            return length
    return min(len(left), len(right))
