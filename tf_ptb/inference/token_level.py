"""The model's interface for decoders and analysis, in token ids instead of text."""

import numbers
from collections.abc import Iterable, Sequence

import numpy as np

from tf_ptb.config import Architecture
from tf_ptb.errors import UsageError
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.scoring import State, run_from_states

_MAX_TOKENS_PER_CHARACTER = 4


def validate_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise UsageError(f"Expected a list of token ids, not {type(ids).__name__}: {ids!r:.40}.")
    id_list = list(ids)
    for index, token_id in enumerate(id_list):
        if not isinstance(token_id, numbers.Integral) or not 0 <= token_id < vocab_size:
            raise UsageError(
                f"The id at index {index:,} must be an integer from 0 to {vocab_size - 1:,}, got {token_id!r:.40}."
            )
    return list(map(int, id_list))


def decode_ids(bundle: ModelBundle, ids: Sequence[int]) -> str:
    return bundle.tokenizer.detokenize(bundle.vocabulary.ids_to_tokens(ids))


def extend_states(bundle: ModelBundle, states: Sequence[State], id_lists: Sequence[list[int]]) -> list[State]:
    if not states:
        return []
    sequences = [[state.last_id, *ids] for state, ids in zip(states, id_lists, strict=True)]
    log_probs, hidden_states = run_from_states(
        bundle.session, states, sequences, return_log_probs=True, return_states=True
    )
    new_states = []
    offset = 0
    for state, ids, hidden_state in zip(states, id_lists, hidden_states, strict=True):
        if ids:
            log_prob = state.log_prob + float(log_probs[offset : offset + len(ids)].sum(dtype=np.float64))
            last_character = decode_ids(bundle, ids[-_MAX_TOKENS_PER_CHARACTER:])[-1:]
            # A suffix's spaces are pending, but these are consumed. A line feed takes no separator either.
            suffix = last_character.strip() or "\n"
            state = State(log_prob, ids[-1], hidden_state.copy(), suffix, state.weights_checksum)
        new_states.append(state)
        offset += len(ids)
    return new_states


def compute_next_log_probs(bundle: ModelBundle, states: Sequence[State]) -> np.ndarray:
    if not states:
        return np.zeros((0, len(bundle.vocabulary)), np.float32)
    hidden_states = np.array([state.hidden_state for state in states])
    return bundle.session.decode_step([state.last_id for state in states], hidden_states)[0]


def compute_hidden_states(bundle: ModelBundle, architecture: Architecture, ids: Sequence[int]) -> np.ndarray:
    """Returns the top layer's h, [T, H], after each of `ids`, which follow `<eos>`."""
    session = bundle.session
    # Each layer has an equal-size slice of the state, which starts with its h.
    start = session.state_size - session.state_size // architecture.num_layers
    outputs = np.empty((1 + len(ids), architecture.hidden_size), np.float32)
    state = bundle.zero_state
    for index, token_id in enumerate([bundle.vocabulary.eos_id, *ids]):
        state = session.run_forward(np.array([[token_id]], np.int32), state).state
        outputs[index] = state[0, start : start + architecture.hidden_size]
    return outputs[1:]
