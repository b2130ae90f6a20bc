"""Scores lines, on their own or after a context, and keeps contexts as immutable states."""

import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_ptb.errors import UsageError
from tf_ptb.inference import surprisal
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.metrics import compute_line_metrics
from tf_ptb.inference.prefix_tree import SequenceOutputs, run_sequences
from tf_ptb.inference.results import Score
from tf_ptb.inference.session import Session
from tf_ptb.text.tokenizers import string_ops
from tf_ptb.text.tokenizers.base import count_token_bytes
from tf_ptb.utils import array_ops


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A model's state after some text. It is immutable, so extending it twice forks it. Only `log_prob` is public."""

    log_prob: float  # Of all text that was added since `model.start`.
    last_id: int = dataclasses.field(repr=False)  # The model has yet to consume this token.
    hidden_state: np.ndarray = dataclasses.field(repr=False)  # [S], before the last token.
    context_suffix: str = dataclasses.field(repr=False)
    weights_checksum: str = dataclasses.field(repr=False)


def run_from_states(
    session: Session,
    states: Sequence[State],
    sequences: Sequence[list[int]],
    return_log_probs: bool,
    return_states: bool,
) -> SequenceOutputs:
    """Runs N `sequences`, each of which starts with its state's `last_id`. Those of one state share their prefixes."""
    state_indices = {state: index for index, state in enumerate(dict.fromkeys(states))}
    hidden_states = np.array([state.hidden_state for state in state_indices])
    indices = [state_indices[state] for state in states]
    return run_sequences(session, sequences, hidden_states, indices, return_log_probs, return_states)


class _ForwardPass(NamedTuple):
    # For each of N texts:
    prepared_texts: list[str]
    byte_counts: list[int]
    offsets: list[int]  # [N + 1], into the fields below.
    sequences: list[list[int]]  # The ids, after the last id of the preceding state.
    hidden_states: np.ndarray  # [N, S], if requested.
    # For the tokens of all texts, concatenated:
    tokens: list[str]
    ids: list[int]
    log_probs: np.ndarray  # If requested. They include the spelling.
    spelling_log_probs: np.ndarray


class Scorer:
    """Each method takes N texts, and the state that each one follows."""

    def __init__(self, bundle: ModelBundle) -> None:
        self.bundle = bundle
        self.joiner = bundle.joiner
        # A line starts from a zero hidden state, after <eos>.
        self.initial_state = State(0.0, bundle.vocabulary.eos_id, bundle.zero_state[0], "", bundle.session.checksum)

    def score_lines(
        self,
        first_line_number: int,
        texts: Sequence[str],
        states: Sequence[State],
        eos: bool,
        per_token: bool = False,
        per_word: bool = False,
        separator: str | None = None,
    ) -> list[Score]:
        outputs = self._run_forward(texts, states, eos, separator, return_log_probs=True, return_states=False)
        token_counts = np.array([end - start for start, end in itertools.pairwise(outputs.offsets)])
        is_unknown = np.array(outputs.ids) == self.bundle.vocabulary.unk_id
        metrics = compute_line_metrics(
            array_ops,
            outputs.log_probs,
            outputs.spelling_log_probs,
            is_unknown,
            np.arange(len(texts)).repeat(token_counts),
            token_counts,
            np.array(outputs.byte_counts),
            len(texts),
        )
        # The columns are in the order of the fields of Score.
        columns: list[Any] = [
            itertools.count(first_line_number),
            texts,
            *(values.tolist() for values in metrics.values()),
        ]
        if per_token or per_word:
            columns += self._build_detail_columns(texts, states, outputs, is_unknown, per_token, per_word)
        return list(map(Score, *columns, strict=False))

    def prefill_contexts(self, texts: Sequence[str], states: Sequence[State]) -> list[State]:
        """Returns the states after `texts`, without scoring them, so each has a `log_prob` of 0."""
        outputs = self._run_forward(texts, states, False, None, return_log_probs=False, return_states=True)
        return self._create_states(states, outputs, [0.0] * len(texts))

    def extend_states(
        self, texts: Sequence[str], states: Sequence[State], eos: bool, separator: str | None
    ) -> list[State]:
        outputs = self._run_forward(texts, states, eos, separator, return_log_probs=True, return_states=True)
        text_indices = np.arange(len(texts)).repeat(np.diff(outputs.offsets))
        totals = array_ops.segment_sum(outputs.log_probs, text_indices, len(texts)) + [
            state.log_prob for state in states
        ]
        return self._create_states(states, outputs, totals.tolist())

    def check_state(self, state: State) -> None:
        if state.weights_checksum != self.initial_state.weights_checksum:
            raise UsageError(
                f"The State belongs to another model (weights checksum {state.weights_checksum}, not "
                f"{self.initial_state.weights_checksum}). Create it with this model's `start`."
            )

    def _run_forward(
        self,
        texts: Sequence[str],
        states: Sequence[State],
        eos: bool,
        separator: str | None,
        return_log_probs: bool,
        return_states: bool,
    ) -> _ForwardPass:
        for state in dict.fromkeys(states):
            self.check_state(state)
        if separator:
            texts = [
                separator + text if state.context_suffix else text for text, state in zip(texts, states, strict=True)
            ]
        prepared_texts = [self.joiner.prepare_text(string_ops, text, eos) for text in texts]
        if return_log_probs:
            self.bundle.mismatch_detector.check_lines(prepared_texts)
        tokens: list[str] = []
        offsets = [0]
        byte_counts = []
        for text, state in zip(prepared_texts, states, strict=True):
            joined_text = self.joiner.join_with_context(string_ops, state.context_suffix, text, separator is not None)
            text_tokens = self.bundle.tokenizer.tokenize(joined_text)
            tokens += text_tokens
            offsets.append(len(tokens))
            byte_counts.append(min(len(joined_text.encode()), count_token_bytes(text_tokens)))
        ids, spelling_log_probs = self.bundle.vocabulary.tokens_to_ids(tokens)

        sequences = [
            [state.last_id, *ids[start:end]]
            for state, (start, end) in zip(states, itertools.pairwise(offsets), strict=True)
        ]
        log_probs, hidden_states = run_from_states(
            self.bundle.session, states, sequences, return_log_probs, return_states
        )
        return _ForwardPass(
            prepared_texts,
            byte_counts,
            offsets,
            sequences,
            hidden_states,
            tokens,
            ids,
            log_probs + spelling_log_probs,
            spelling_log_probs,
        )

    def _create_states(self, states: Sequence[State], outputs: _ForwardPass, log_probs: list[float]) -> list[State]:
        return [
            State(
                log_probs[index],
                outputs.sequences[index][-1],
                outputs.hidden_states[index].copy(),  # A view would keep the whole batch in memory.
                self.joiner.get_next_suffix(string_ops, state.context_suffix, outputs.prepared_texts[index]),
                state.weights_checksum,
            )
            for index, state in enumerate(states)
        ]

    def _build_detail_columns(
        self,
        texts: Sequence[str],
        states: Sequence[State],
        outputs: _ForwardPass,
        is_unknown: np.ndarray,
        per_token: bool,
        per_word: bool,
    ) -> list[Any]:
        """Returns the columns `token_log_probs`, `token_unknown` and `words` of the scores."""
        spans = list(itertools.starmap(slice, itertools.pairwise(outputs.offsets)))
        columns: list[Any] = [itertools.repeat(None)] * 3
        if per_token:
            composed_tokens = (unicodedata.normalize("NFC", token) for token in outputs.tokens)
            pairs = list(zip(composed_tokens, outputs.log_probs.tolist(), strict=True))
            columns[0] = [pairs[span] for span in spans]
            columns[1] = [is_unknown[span].tolist() for span in spans]
        if per_word:
            end_log_probs = self._word_scorer.compute_word_end_log_probs(
                outputs.sequences, [state.hidden_state for state in states]
            )
            columns[2] = [
                self._word_scorer.compute_word_surprisals(
                    text, state.context_suffix, outputs.tokens[span], outputs.log_probs[span], is_unknown[span], ends
                )
                for text, state, span, ends in zip(texts, states, spans, end_log_probs, strict=True)
            ]
        return columns

    @functools.cached_property
    def _word_scorer(self) -> surprisal.WordScorer:
        return surprisal.WordScorer(self.bundle)
