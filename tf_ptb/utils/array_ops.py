"""The NumPy primitives of array functions that also run inside the SavedModel.

Such a function takes this module, or export/saved_model/array_ops.py, as its first argument `xp`. Reductions and
scans work along the last axis.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

type Array = Any  # A NumPy array or a tf.Tensor.
type ArrayOps = Any  # This module, or export/saved_model/array_ops.py.

exp = np.exp
where = np.where
minimum = np.minimum
maximum = np.maximum
reshape = np.ndarray.reshape
reduce_any = np.ndarray.any


def log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)


def reduce_max(values: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(values, -1)


def reduce_sum(values: np.ndarray) -> np.ndarray:
    return np.add.reduce(values, -1)


def cumsum(values: np.ndarray) -> np.ndarray:
    return np.add.accumulate(values, -1)


def argmax(values: np.ndarray) -> np.ndarray:
    return values.argmax(-1)


find_first_true = argmax


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(dtype)


def gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return values[indices]


def gather_per_row(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns values[i, indices[i]] for each row i."""
    return values[np.arange(len(indices)), indices]


def pad_columns(values: np.ndarray, count: int) -> np.ndarray:
    """Appends `count` columns of zeros to `values`, [B, N]."""
    return np.concatenate([values, np.zeros((len(values), count), values.dtype)], axis=1)


def segment_sum(values: np.ndarray, segment_ids: np.ndarray, segment_count: int) -> np.ndarray:
    """Returns the float64 sums, [segment_count], of `values`, [N], grouped by `segment_ids`, [N]."""
    return np.bincount(segment_ids, values, segment_count)


def top_k(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `k` largest of `values`, [N], in descending order, and their indices."""
    indices = np.sort(np.argpartition(values, -k)[-k:]) if k < len(values) else np.arange(len(values))
    indices = indices[np.argsort(-values[indices], kind="stable")]
    return values[indices], indices


def cond(condition: bool, run_if_true: Callable[[], Any], run_if_false: Callable[[], Any]) -> Any:
    return run_if_true() if condition else run_if_false()


def while_loop(should_continue: Callable[..., Any], run_body: Callable[..., Any], variables: Any) -> Any:
    while should_continue(*variables):
        variables = run_body(*variables)
    return variables
