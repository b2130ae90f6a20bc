"""Finds the tokens that start with a prefix."""

import bisect
from collections.abc import Sequence

import numpy as np

from tf_ptb.text.tokenizers.base import INVALID_BYTE


class PrefixIndex:
    """Sorts a vocabulary by its bytes, so that the tokens with a common prefix are a range of ranks."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._sorted_bytes = sorted(token_bytes)
        self._ids_by_rank = np.array(sorted(range(len(token_bytes)), key=token_bytes.__getitem__))
        self.ranks = np.argsort(self._ids_by_rank).astype(np.int32)  # [V], by token id.

    def find_ids(self, prefix: bytes) -> np.ndarray:
        """Returns the ids of the tokens that start with `prefix`, or equal it."""
        _, end = self.find_extension_ranks(prefix)
        return self._ids_by_rank[bisect.bisect_left(self._sorted_bytes, prefix) : end]

    def find_extension_ranks(self, prefix: bytes) -> tuple[int, int]:
        """Returns the half-open range of ranks of the tokens that start with `prefix` and are longer."""
        return bisect.bisect(self._sorted_bytes, prefix), bisect.bisect(self._sorted_bytes, prefix + INVALID_BYTE)
