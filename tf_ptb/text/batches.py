"""Batches a token stream for truncated backpropagation through time (BPTT)."""

import functools
import math
from collections.abc import Callable

import numpy as np

# In tokens. Long enough that discontinuities are rare, and short enough to sample every region of the corpus.
_SEGMENT_LENGTH = 1000
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Batches:
    """A token stream reshaped into `batch_size` contiguous rows and read `num_steps` columns per step.

    Args:
        ids: int32 [tokens].
        augment: Called as `augment(window, epoch)` on each window; returns the ids to use instead.
    """

    def __init__(
        self,
        ids: np.ndarray,
        batch_size: int,
        num_steps: int,
        augment: Callable[[np.ndarray, int], np.ndarray] | None = None,
    ) -> None:
        column_count = len(ids) // batch_size
        self._rows = ids[: batch_size * column_count].reshape(batch_size, column_count)
        self._num_steps = num_steps
        self._augment = augment
        self.steps_per_epoch = (column_count - 1) // num_steps
        self.tokens_per_batch = batch_size * num_steps

    def get_window(
        self, first_batch: int, batch_count: int, epoch: int = 0, permute_segments: bool = False
    ) -> np.ndarray:
        """Returns the inputs of `batch_count` batches and the last target, as int32 [B, batch_count * num_steps + 1].

        Set `permute_segments` so that even a part of an epoch samples each row uniformly.
        """
        columns = np.arange(first_batch * self._num_steps, (first_batch + batch_count) * self._num_steps + 1)
        if permute_segments:
            columns = self._segment_order[columns // _SEGMENT_LENGTH] * _SEGMENT_LENGTH + columns % _SEGMENT_LENGTH
        ids = self._rows[:, columns]
        return self._augment(ids, epoch) if self._augment else ids

    @functools.cached_property
    def _segment_order(self) -> np.ndarray:
        """The segment indices, ordered by a golden-ratio low-discrepancy sequence, with the partial segment last.

        Any contiguous slice of this order is spread evenly over the row.
        """
        full_segment_count = self._rows.shape[1] // _SEGMENT_LENGTH
        sequence = np.arange(full_segment_count) * _GOLDEN_RATIO % 1
        ranks = sequence.argsort().argsort()
        return np.append(ranks, full_segment_count)


def sample_blocks(ids: np.ndarray, block_count: int, block_length: int) -> np.ndarray:
    """Returns `block_count` evenly spaced blocks of `ids`, [tokens], concatenated, or all `ids` if they are fewer."""
    if len(ids) <= block_count * block_length:
        return ids
    starts = np.linspace(0, len(ids) - block_length, block_count, dtype=np.int64)
    return ids[starts[:, None] + np.arange(block_length)].ravel()
