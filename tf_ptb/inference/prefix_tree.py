"""Runs the model over many token sequences, computing each prefix that they share only once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tf_ptb.inference.session import Session

_PADDING = -1
_MAX_SEQUENCES_PER_BATCH = 512
_MAX_PADDED_TOKENS_PER_BATCH = 1_000_000
# These bound the memory of one graph call, whatever the length of a sequence.
_MAX_ROWS_PER_CALL = 512
_MIN_ROWS_PER_CALL = 16
_MAX_LOGITS_PER_CALL = 4_000_000

# As `Session.score_features`.
type FeatureScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class SequenceOutputs(NamedTuple):
    """What was not requested is left as zeros."""

    log_probs: np.ndarray  # float32 [tokens]: of each token after the first, with all sequences concatenated.
    states: np.ndarray  # float32 [N, S]: the hidden state before each sequence's last token. [0, S] if not requested.


def run_sequences(
    session: Session,
    sequences: Sequence[list[int]],
    initial_states: np.ndarray,
    state_indices: Sequence[int],
    return_log_probs: bool,
    return_states: bool,
    score_features: FeatureScorer | None = None,
) -> SequenceOutputs:
    """Runs the model on all but the last token of each sequence.

    Args:
        sequences: N lists of token ids, none empty.
        initial_states: float32 [K, S].
        state_indices: The row of `initial_states` that precedes each sequence, [N].
        score_features: Computes another value for each token in place of its log-probability.
    """
    if len(sequences) == 1 and score_features is None:
        return run_sequence(session, sequences[0], initial_states[state_indices[0], None], return_log_probs)
    offsets = np.cumsum([0, *(len(sequence) - 1 for sequence in sequences)])
    log_probs = np.zeros(offsets[-1], np.float32)
    states = initial_states[list(state_indices) if return_states else []]
    # Sorting makes the sequences with a common prefix adjacent.
    order = sorted(
        (index for index, sequence in enumerate(sequences) if len(sequence) > 1),
        key=lambda index: (state_indices[index], sequences[index]),
    )
    score_features = (score_features or session.score_features) if return_log_probs else None
    for batch in _split_into_batches(order, sequences):
        tree = _PrefixTree([sequences[index] for index in batch], [state_indices[index] for index in batch])
        edge_log_probs, final_states = _run_tree(session, tree, initial_states, score_features, return_states)
        if return_log_probs:
            depths, columns = np.nonzero(tree.is_active)
            log_probs[offsets[batch][columns] + depths] = edge_log_probs[tree.edge_indices[depths, columns]]
        if return_states:
            states[batch] = final_states
    return SequenceOutputs(log_probs, states)


def run_sequence(
    session: Session, sequence: Sequence[int] | np.ndarray, state: np.ndarray, return_log_probs: bool
) -> SequenceOutputs:
    """As `run_sequences`, for one sequence that follows `state`, [1, S]. A short one takes one graph call."""
    ids = np.asarray(sequence, np.int32)
    log_probs = np.zeros(len(ids) - 1, np.float32)
    window_length = _get_rows_per_call(session)
    for start in range(0, len(log_probs), window_length):
        window = ids[start : start + window_length + 1]
        targets = np.empty((len(window) - 1 if return_log_probs else 0, 2), np.int64)
        if return_log_probs:
            targets[:, 0] = np.arange(len(targets))
            targets[:, 1] = window[1:]
        outputs = session.run_forward(window[:-1, None], state, targets)
        log_probs[start : start + len(targets)] = outputs.target_log_probs
        state = outputs.state
    return SequenceOutputs(log_probs, state)


class _PrefixTree:
    """The trie of a sorted batch of sequences. Its matrices are [depth, sequence].

    A node is a distinct prefix that some token follows, and costs one time step and one softmax row. An edge is a
    distinct pair of a node and its next token. Both are numbered by depth, and then in the order of the sequences.
    """

    def __init__(self, sequences: list[list[int]], state_indices: list[int]) -> None:
        self.lengths = np.array([len(sequence) for sequence in sequences])
        has_token = np.arange(self.lengths.max())[:, None] < self.lengths
        ids = np.full(has_token.shape, _PADDING, np.int32)
        ids.T[has_token.T] = list(itertools.chain.from_iterable(sequences))
        roots = np.array(state_indices)

        # Whether a sequence differs from the previous one at or before each depth.
        differs = np.ones(ids.shape, bool)
        differs[:, 1:] = ids[:, 1:] != ids[:, :-1]
        differs[0, 1:] |= roots[1:] != roots[:-1]
        differs = np.logical_or.accumulate(differs)

        self.is_active = has_token[1:]
        is_new_node = differs[:-1].copy()
        is_new_node[:, 1:] |= ~self.is_active[:, :-1]  # The previous sequence ends here, so it has no such node.
        is_new_node &= self.is_active
        is_new_edge = differs[1:] & self.is_active
        node_indices = is_new_node.cumsum().reshape(is_new_node.shape) - 1
        self.edge_indices = is_new_edge.cumsum().reshape(is_new_edge.shape) - 1
        self.edges = np.stack([node_indices[is_new_edge], ids[1:][is_new_edge]], axis=1)  # [edges, 2]: node, token id

        self.node_ids = ids[:-1][is_new_node]
        self.depth_offsets = np.concatenate([[0], node_indices[:, -1] + 1])
        # A node's row is its index among the nodes of its depth. The parent row of a root is its initial state's.
        self.node_rows = node_indices - self.depth_offsets[:-1, None]
        self.parent_rows = np.concatenate([roots[None], self.node_rows[:-1]])[is_new_node]
        # The depths at which a sequence has ended or branched, so that the batch of states changes.
        self.is_boundary = np.ones(len(self.is_active), bool)
        changes = (is_new_node[1:] != is_new_node[:-1]) | (self.is_active[1:] != self.is_active[:-1])
        self.is_boundary[1:] = changes.any(axis=1)

    def split_into_chunks(self) -> Iterator[tuple[int, int]]:
        """Yields the start and end of each range of depths that is a [T, B] block of one graph call."""
        boundaries = [*np.flatnonzero(self.is_boundary).tolist(), len(self.is_boundary)]
        widths = np.diff(self.depth_offsets).tolist()
        for start, end in itertools.pairwise(boundaries):
            max_length = max(_MAX_ROWS_PER_CALL // widths[start], 1)
            for depth in range(start, end, max_length):
                yield depth, min(depth + max_length, end)


def _run_tree(
    session: Session,
    tree: _PrefixTree,
    initial_states: np.ndarray,
    score_features: FeatureScorer | None,
    return_states: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log-probability of each edge of `tree`, and the final state of each of its sequences."""
    log_probs = np.zeros(len(tree.edges), np.float32)
    final_states = np.zeros((len(tree.lengths) if return_states else 0, session.state_size), np.float32)
    offsets = tree.depth_offsets.tolist()
    rows_per_call = _get_rows_per_call(session)
    pending_features: list[np.ndarray] = []
    scored_node_count = 0
    state = initial_states
    for start, end in tree.split_into_chunks():
        ids = tree.node_ids[offsets[start] : offsets[end]].reshape(end - start, -1)
        outputs = session.run_forward(ids, state[tree.parent_rows[offsets[start] : offsets[start + 1]]])
        state = outputs.state
        if return_states:
            ends_here = tree.lengths == end + 1
            final_states[ends_here] = state[tree.node_rows[end - 1, ends_here]]
        if score_features:
            # The softmax waits for many rows, since a matmul over few is inefficient.
            pending_features.append(outputs.features)
            if offsets[end] - scored_node_count >= rows_per_call or offsets[end] == offsets[-1]:
                features = np.concatenate(pending_features)
                _score_edges(score_features, rows_per_call, features, scored_node_count, tree.edges, log_probs)
                pending_features.clear()
                scored_node_count = offsets[end]
    return log_probs, final_states


def _score_edges(
    score_features: FeatureScorer,
    rows_per_call: int,
    features: np.ndarray,
    first_node: int,
    edges: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Fills `log_probs`, [edges], for the consecutive nodes from `first_node` whose `features`, [N, E], are given."""
    call_count = max(len(features) // rows_per_call, 1)
    bounds = [len(features) * index // call_count for index in range(call_count + 1)]
    for start, end in itertools.pairwise(bounds):
        edge_range = slice(*np.searchsorted(edges[:, 0], [first_node + start, first_node + end]))
        log_probs[edge_range] = score_features(features[start:end], edges[edge_range] - [first_node + start, 0])


def _get_rows_per_call(session: Session) -> int:
    return min(max(_MAX_LOGITS_PER_CALL // session.vocab_size, _MIN_ROWS_PER_CALL), _MAX_ROWS_PER_CALL)


def _split_into_batches(order: list[int], sequences: Sequence[list[int]]) -> Iterator[list[int]]:
    """Splits the indices in `order` into consecutive batches whose padded size is bounded."""
    batch: list[int] = []
    max_length = 0
    for index in order:
        max_length = max(max_length, len(sequences[index]))
        is_full = len(batch) == _MAX_SEQUENCES_PER_BATCH or max_length * len(batch) > _MAX_PADDED_TOKENS_PER_BATCH
        if is_full:
            yield batch
            batch = []
            max_length = len(sequences[index])
        batch.append(index)
    if batch:
        yield batch
