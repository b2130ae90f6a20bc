"""Layer sizes, parameter counts and compute costs, derived from an `Architecture` without building the model."""

import itertools

import numpy as np

from tf_ptb.config import Architecture
from tf_ptb.model.kernels.cells import CELLS

# The ratio between consecutive cutoffs of an adaptive softmax.
_CUTOFF_RATIO = 3
_MIN_TAIL_INPUT_SIZE = 16


def get_cluster_ranges(architecture: Architecture, vocab_size: int) -> list[range]:
    """Returns the token id range of each softmax cluster: the head, then the tails. A full softmax has only a head."""
    boundaries = [0]
    cutoff = architecture.adaptive_softmax  # 0 disables the adaptive softmax.
    # A cutoff must leave at least half of the vocabulary above it. A shorter remainder is merged into the last cluster.
    while cutoff > 0 and 2 * cutoff <= vocab_size:
        boundaries.append(cutoff)
        cutoff *= _CUTOFF_RATIO
    boundaries.append(vocab_size)
    return [range(start, stop) for start, stop in itertools.pairwise(boundaries)]


def get_cluster_input_size(architecture: Architecture, cluster_index: int) -> int:
    """Returns the input size of a cluster's softmax layer. `cluster_index` is 0 for the head.

    Without weight tying, each tail's input size is half that of the previous cluster, down to a minimum.
    """
    embedding_size = architecture.effective_embedding_size
    if architecture.tie_weights:
        return embedding_size
    reduced_size = max(embedding_size // 2**cluster_index, _MIN_TAIL_INPUT_SIZE)
    return min(reduced_size, embedding_size)


def estimate_parameter_count(architecture: Architecture, vocab_size: int) -> int:
    """Counts the weights of the embedding, recurrent kernels and softmax kernels, which are nearly all parameters."""
    parameter_count = vocab_size * architecture.effective_embedding_size + _count_recurrent_weights(architecture)
    if not architecture.tie_weights:
        for cluster_index, id_range in enumerate(get_cluster_ranges(architecture, vocab_size)):
            parameter_count += get_cluster_input_size(architecture, cluster_index) * len(id_range)
    return parameter_count


def count_macs_per_token(architecture: Architecture, token_counts: np.ndarray) -> float:
    """Returns the forward pass's mean multiply-accumulates (MACs) per token, for a corpus with `token_counts` [V]."""
    hidden_size = architecture.hidden_size
    embedding_size = architecture.effective_embedding_size
    head_range, *tail_ranges = get_cluster_ranges(architecture, len(token_counts))

    recurrent_macs = _count_recurrent_weights(architecture)
    gate_macs = embedding_size * hidden_size if architecture.gate_outputs else 0
    projection_macs = hidden_size * embedding_size if embedding_size != hidden_size else 0
    head_macs = embedding_size * len(head_range)

    # A tail is computed only for the targets in its range.
    tail_macs = 0.0
    for cluster_index, id_range in enumerate(tail_ranges, start=1):
        token_fraction = token_counts[id_range.start : id_range.stop].sum() / token_counts.sum()
        tail_macs += token_fraction * len(id_range) * get_cluster_input_size(architecture, cluster_index)
    return recurrent_macs + gate_macs + projection_macs + head_macs + float(tail_macs)


def _count_recurrent_weights(architecture: Architecture) -> int:
    """Counts the weights of the input kernels and recurrent kernels of all recurrent layers."""
    hidden_size = architecture.hidden_size
    input_kernel_rows = architecture.effective_embedding_size + (architecture.num_layers - 1) * hidden_size
    recurrent_kernel_rows = architecture.num_layers * hidden_size
    column_count = CELLS[architecture.cell].gates * hidden_size
    return (input_kernel_rows + recurrent_kernel_rows) * column_count
