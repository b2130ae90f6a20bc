"""The Python primitives of string functions that also run inside the SavedModel.

Such a function takes this module, or export/saved_model/string_ops.py, as its first argument `ops`. Here a text is
one `str`, and there it is a vector of them.
"""

import functools
from typing import Any

import re2

from tf_ptb.text.tokenizers.pipeline import Pipeline

type Text = Any  # A str, or a string tensor [N].
type StringOps = Any  # This module, or export/saved_model/string_ops.py.


def apply_pipeline(text: str, pipeline: Pipeline) -> str:
    return pipeline.apply_steps(text)


@functools.lru_cache(4096)
def is_full_match(text: str, pattern: str) -> bool:
    """Meant for texts of a few characters, whose results it caches."""
    return re2.fullmatch(pattern, text) is not None


def get_first_character(text: str) -> str:
    return text[:1]


def where(condition: bool, text_if_true: str, text_if_false: str) -> str:
    return text_if_true if condition else text_if_false
