"""Finds the most probable whole words that start with a prefix, for word-level and subword models."""

import heapq
import itertools
import math
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.prefix_tree import run_sequence
from tf_ptb.inference.scoring import State
from tf_ptb.text.tokenizers.base import INVALID_BYTE
from tf_ptb.text.tokenizers.prefix_index import PrefixIndex
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.tokenizers.word_tokenizers import CLITICS
from tf_ptb.text.word_boundaries import WORD_JOINERS, is_unspaced, is_word_character
from tf_ptb.utils import array_ops

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_CLITIC_LENGTH = 3
_NODES_PER_ITERATION = 8
# At this limit, which an untrained model can reach, the search returns the best words so far.
_MAX_ITERATIONS = 400
_MIN_BOUNDARY_PROBABILITY = 1e-30  # Avoids log(0).

type Completions = list[tuple[str, float]]  # Words and their probabilities, most probable first.


def _is_valid_word(text: str) -> bool:
    """Returns whether each joiner-separated part of `text` starts with a letter or a digit."""
    return all(part and unicodedata.category(part[0])[0] in "LN" for part in re.split(f"[{WORD_JOINERS}]", text))


class VocabularySearch:
    """Searches a word-level vocabulary. A word is one token or, in PTB-style text, a stem and a clitic such as n't."""

    def __init__(self, bundle: ModelBundle) -> None:
        self._session = bundle.session
        self._tokens = bundle.vocabulary.tokens
        self._is_ptb = bundle.tokenizer.name == "ptb"
        self._prefix_index = PrefixIndex([token.encode() for token in self._tokens])
        self._token_to_id = {token: token_id for token_id, token in enumerate(self._tokens)}
        self._clitics = [clitic for clitic in CLITICS if clitic in self._token_to_id]
        # These are fragments of contractions, and PTB's placeholder for numbers.
        non_words = {"n't", "ca", "wo", "ai", "N"} if self._is_ptb else {"n't"}
        self._is_word = np.array([token[:1].isalnum() and token not in non_words for token in self._tokens])

    def find_words(self, state: State, prefix: str, top_k: int) -> Completions:
        """Returns the `top_k` most probable words after `state` that start with `prefix`."""
        normalized_prefix = prefix.replace("’", "'")
        if self._is_ptb:
            normalized_prefix = normalized_prefix.lower()
        (log_probs,), rnn_state = self._session.decode_step([state.last_id], state.hidden_state[None])
        probabilities = np.exp(log_probs, dtype=np.float64)
        matching_ids = self._prefix_index.find_ids(normalized_prefix.encode())
        prefix_probability = probabilities[matching_ids].sum()
        word_ids = matching_ids[self._is_word[matching_ids]]
        top_ids = word_ids[array_ops.top_k(probabilities[word_ids], top_k)[1]]
        word_probabilities = {self._tokens[token_id]: probabilities[token_id] for token_id in top_ids}

        for stem, clitic in self._find_clitic_splits(normalized_prefix):
            stem_id = self._token_to_id[stem]
            (clitic_log_probs,), _ = self._session.decode_step([stem_id], rnn_state)
            probability = probabilities[stem_id] * math.exp(clitic_log_probs[self._token_to_id[clitic]])
            word_probabilities[stem + clitic] = probability
            prefix_probability += probability

        use_uppercase = self._is_ptb and prefix[1:].isupper()
        completions = []
        for word in heapq.nlargest(top_k, word_probabilities, key=word_probabilities.__getitem__):
            suffix = word[len(normalized_prefix) :]
            if use_uppercase:
                suffix = suffix.upper()
            completions.append((prefix + suffix, float(word_probabilities[word] / prefix_probability)))
        return completions

    def _find_clitic_splits(self, prefix: str) -> list[tuple[str, str]]:
        """Returns each (stem, clitic) pair of tokens for which `prefix` is the stem and the start of the clitic."""
        splits = []
        for clitic, length in itertools.product(self._clitics, range(1, _MAX_CLITIC_LENGTH + 1)):
            stem = prefix[:-length]
            if stem and prefix[-length:] == clitic[:length] and stem in self._token_to_id:
                splits.append((stem, clitic))
        return splits


class _Hypothesis(NamedTuple):
    """A sequence of subwords that the model has consumed."""

    text: bytes
    subword_offsets: tuple[int, ...]  # The start of each subword in `text`.
    rnn_state: np.ndarray  # [S], after the last subword

    def append_subword(self, subword: bytes, rnn_state: np.ndarray) -> _Hypothesis:
        return _Hypothesis(self.text + subword, (*self.subword_offsets, len(self.text)), rnn_state)


class _Node(NamedTuple):
    """A candidate extension of a hypothesis by one token."""

    log_prob: float  # Of the hypothesis and the token.
    parent: _Hypothesis
    token_id: int


class _Frontier:
    """The unexpanded nodes of a best-first search, stored in arrays because one expansion adds thousands."""

    def __init__(self) -> None:
        self._hypotheses: list[_Hypothesis] = []
        # Each array is [nodes, 3]. Its columns are the log-probability, the hypothesis index and the token id.
        self._node_arrays: list[np.ndarray] = []

    def push_nodes(self, parent: _Hypothesis, log_probs: np.ndarray, token_ids: np.ndarray) -> None:
        """Adds a node for each of `token_ids`. `log_probs`, [V], includes the log-probability of `parent`."""
        parent_indices = np.full(len(token_ids), len(self._hypotheses))
        self._node_arrays.append(np.column_stack([log_probs[token_ids], parent_indices, token_ids]))
        self._hypotheses.append(parent)

    def pop_best_nodes(self, count: int, threshold: float) -> list[_Node]:
        """Prunes the nodes whose log-probability is not above `threshold`, then pops the best `count`."""
        rows = np.concatenate(self._node_arrays)
        rows = rows[rows[:, 0] > threshold]
        _, best_indices = array_ops.top_k(rows[:, 0], count)
        self._node_arrays = [np.delete(rows, best_indices, axis=0)]
        return [
            _Node(log_prob, self._hypotheses[int(parent_index)], int(token_id))
            for log_prob, parent_index, token_id in rows[best_indices].tolist()
        ]


class SubwordSearch:
    """Searches subword sequences best first, so the result is exact.

    A word's probability is that of its subwords, times the probability that the next token starts with a word boundary.
    """

    def __init__(self, bundle: ModelBundle) -> None:
        assert isinstance(bundle.tokenizer, SubwordTokenizer)
        self._bundle = bundle
        self._session = bundle.session
        self._subwords = list(bundle.tokenizer.token_bytes)
        self._subwords[bundle.vocabulary.unk_id] = INVALID_BYTE  # Matches no UTF-8 text.
        self._subword_set = set(self._subwords)
        self._max_subword_length = max(map(len, self._subwords))
        self._prefix_index = bundle.tokenizer.prefix_index
        texts = [subword.decode("utf-8", "replace") for subword in self._subwords]
        # Masks over the vocabulary, each [V].
        self._is_boundary = np.array([not is_word_character(text[0]) for text in texts], np.float32)
        self._can_continue_word = np.array([all(map(is_word_character, text)) for text in texts])
        # In a script without spaces, nothing marks the end of a word, so each token is offered as one.
        self._is_whole_word = np.array(list(map(is_unspaced, texts)))
        self._can_start_word = np.array([all(map(is_word_character, text.lstrip(" \t"))) for text in texts])
        self._can_start_word |= self._is_whole_word

    def find_words(self, state: State, prefix: str, top_k: int) -> Completions:
        """Returns the `top_k` most probable words after `state` that start with `prefix`."""
        # The context's trailing whitespace is tokenized with the word that follows it.
        whitespace = state.context_suffix[len(state.context_suffix.rstrip(" \t")) :]
        ids, _ = self._bundle.vocabulary.tokens_to_ids(self._bundle.tokenizer.tokenize(whitespace + prefix))
        stable_count = self._count_stable_prefix_tokens(ids)
        stable_text = b"".join(self._subwords[token_id] for token_id in ids[:stable_count]).decode()
        sequence = [state.last_id, *ids]
        rnn_state = state.hidden_state[None]
        if stable_count:
            rnn_state = run_sequence(self._session, sequence[: stable_count + 1], rnn_state, False).states
        frontier, prefix_log_prob = self._create_frontier(sequence[stable_count:], rnn_state)
        word_start = stable_text[len(whitespace) :]
        word_offset = max(len(whitespace) - len(stable_text), 0)
        word_log_probs: dict[str, float] = {}
        for _ in range(_MAX_ITERATIONS):
            # Extending a node only lowers its probability, so nodes below the k-th best word can be pruned.
            threshold = -math.inf
            if len(word_log_probs) >= top_k:
                threshold = heapq.nlargest(top_k, word_log_probs.values())[-1]
            nodes = frontier.pop_best_nodes(_NODES_PER_ITERATION, threshold)
            if not nodes:
                break
            nodes = [node for node in nodes if self._is_canonical_tokenization(node)]
            if nodes:
                word_log_probs |= self._expand_nodes(nodes, frontier, threshold, word_offset)
        top_words = heapq.nlargest(top_k, word_log_probs, key=word_log_probs.__getitem__)
        return [(word_start + word, math.exp(word_log_probs[word] - prefix_log_prob)) for word in top_words]

    def _count_stable_prefix_tokens(self, ids: list[int]) -> int:
        """Returns how many leading `ids` of a long prefix no completion can retokenize. The search skips them."""
        remaining_length = 0
        for index in reversed(range(len(ids))):
            subword = self._subwords[ids[index]]
            remaining_length += len(subword)
            # What remains must start as a word does, so that it is a valid word exactly if the whole is.
            if remaining_length > 2 * self._max_subword_length and subword.decode("utf-8", "replace")[0].isalnum():
                return index
        return 0

    def _create_frontier(self, sequence: list[int], rnn_state: np.ndarray) -> tuple[_Frontier, float]:
        """Returns the nodes whose token reaches or passes the end of the prefix, and the prefix's log-probability.

        `sequence` is the token before the prefix and then the prefix's tokens, and `rnn_state`, [1, S], precedes it.
        """
        prefix = b"".join(self._subwords[token_id] for token_id in sequence[1:])
        frontier = _Frontier()
        covering_log_probs = []
        hypothesis = _Hypothesis(b"", (), rnn_state[0])
        hypothesis_log_prob = 0.0
        # An empty prefix has no tokens but still needs one decode step.
        for input_id, next_id in itertools.pairwise(sequence if prefix else sequence * 2):
            (log_probs,), rnn_state = self._session.decode_step([input_id], rnn_state)
            hypothesis = hypothesis._replace(rnn_state=rnn_state[0])
            covering_ids = self._prefix_index.find_ids(prefix[len(hypothesis.text) :])
            covering_log_probs.append(hypothesis_log_prob + log_probs[covering_ids].astype(np.float64))
            candidate_ids = covering_ids[self._can_start_word[covering_ids] | (covering_ids == next_id)]
            frontier.push_nodes(hypothesis, hypothesis_log_prob + log_probs, candidate_ids)
            # The next iteration updates the RNN state with this subword.
            hypothesis = hypothesis.append_subword(self._subwords[next_id], rnn_state[0])
            hypothesis_log_prob += float(log_probs[next_id])
        return frontier, float(np.logaddexp.reduce(np.concatenate(covering_log_probs)))

    def _expand_nodes(
        self, nodes: list[_Node], frontier: _Frontier, threshold: float, word_offset: int
    ) -> dict[str, float]:
        """Pushes the children of `nodes` that are above `threshold`, and returns the log-probability of each new word.

        `word_offset` is the number of whitespace bytes that precede the word in each hypothesis.
        """
        token_ids = [node.token_id for node in nodes]
        parent_states = np.array([node.parent.rnn_state for node in nodes])
        batch_log_probs, rnn_states = self._session.decode_step(token_ids, parent_states)
        word_log_probs = {}
        for node, log_probs, rnn_state in zip(nodes, batch_log_probs, rnn_states, strict=True):
            hypothesis = node.parent.append_subword(self._subwords[node.token_id], rnn_state)
            word = hypothesis.text[word_offset:].decode("utf-8", "replace")
            is_whole_word = self._is_whole_word[node.token_id]
            # A Thai vowel sign may continue the typed text, but punctuation is no suggestion.
            is_valid = unicodedata.category(word[0])[0] in "LNM" if is_whole_word else _is_valid_word(word)
            if is_valid and _REPLACEMENT_CHARACTER not in word:
                boundary_probability = 1.0
                if not is_whole_word:
                    boundary_probability = max(np.exp(log_probs) @ self._is_boundary, _MIN_BOUNDARY_PROBABILITY)
                word_log_probs[word] = node.log_prob + math.log(boundary_probability)
            # Appending a letter tests for a valid prefix: "don'" is not a word, but it can be extended to one.
            if not is_whole_word and (not word or _is_valid_word(word + "a")):
                is_allowed = self._can_continue_word if word else self._can_continue_word | self._is_whole_word
                child_log_probs = node.log_prob + log_probs
                child_ids = np.flatnonzero(is_allowed & (child_log_probs > threshold))
                frontier.push_nodes(hypothesis, child_log_probs, child_ids)
        return word_log_probs

    def _is_canonical_tokenization(self, node: _Node) -> bool:
        """Returns False if the node's token completes a longer subword, which longest-match tokenization would take."""
        text = node.parent.text + self._subwords[node.token_id]
        end_offsets = range(len(node.parent.text) + 1, len(text) + 1)
        return not any(
            text[start:end] in self._subword_set for start in node.parent.subword_offsets for end in end_offsets
        )
