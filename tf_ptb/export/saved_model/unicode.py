"""Unicode normalization (NFD and NFC) built from standard TensorFlow ops, since TensorFlow has no op for it.

Normalization makes decomposed and precomposed characters compare equal, including inside the SavedModel.
"""

import functools
import itertools
import sys
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ptb.text.tokenizers.base import INVALID_BYTE

STRINGS_SPEC = tf.TensorSpec([None], tf.string)
# No code point from this one up decomposes or combines.
_CODE_POINT_LIMIT = 0x30000
_MAX_DECOMPOSITION_LENGTH = 4
_COMBINING_CLASS_COUNT = 256
_PADDING = -1
# The key of a pair of code points is first * _PAIR_KEY_BASE + second.
_PAIR_KEY_BASE = sys.maxunicode + 1
_SENTINEL_PAIR_KEY = 2**62

_to_nfd = functools.partial(unicodedata.normalize, "NFD")
_to_nfc = functools.partial(unicodedata.normalize, "NFC")


class _NormalizationTables(NamedTuple):
    """Unicode data for binary search. Each array ends with a sentinel entry that keeps the search in bounds."""

    code_points: np.ndarray  # int32 [N], sorted: the code points that decompose or combine
    decompositions: np.ndarray  # int32 [N, _MAX_DECOMPOSITION_LENGTH], padded with _PADDING
    combining_classes: np.ndarray  # int32 [N]
    pair_keys: np.ndarray  # int64 [M], sorted: the pairs of code points that compose
    composites: np.ndarray  # int32 [M]
    nfd_unstable_pattern: str  # Matches the spans that NFD may change.
    nfc_unstable_pattern: str  # Matches the spans that NFC may change.


@functools.cache
def _get_tables() -> _NormalizationTables:
    characters = [
        char for char in map(chr, range(_CODE_POINT_LIMIT)) if unicodedata.combining(char) or _to_nfd(char) != char
    ]
    composites = [char for char in characters if _to_nfd(char) != char and _to_nfc(char) == char]
    composite_by_pair = dict(sorted((_split_composite(char), char) for char in composites))
    second_characters = {second for _, second in composite_by_pair}
    nfc_unstable_characters = second_characters | {
        char
        for char in characters
        if unicodedata.combining(char) or _to_nfc(char) != char or _to_nfd(char)[0] in second_characters
    }
    padding = [_PADDING] * _MAX_DECOMPOSITION_LENGTH
    decompositions = [
        [*map(ord, _to_nfd(char)), *padding][:_MAX_DECOMPOSITION_LENGTH] for char in [*characters, chr(sys.maxunicode)]
    ]
    pair_keys = [ord(first) * _PAIR_KEY_BASE + ord(second) for first, second in composite_by_pair]
    return _NormalizationTables(
        code_points=np.array([*map(ord, characters), sys.maxunicode], np.int32),
        decompositions=np.array(decompositions, np.int32),
        combining_classes=np.array([*map(unicodedata.combining, characters), 0], np.int32),
        pair_keys=np.array([*pair_keys, _SENTINEL_PAIR_KEY], np.int64),
        composites=np.array([*map(ord, composite_by_pair.values()), 0], np.int32),
        nfd_unstable_pattern=f"{_build_character_class(characters)}+",
        nfc_unstable_pattern=f".?{_build_character_class(nfc_unstable_characters)}+",
    )


@tf.function(input_signature=[STRINGS_SPEC], autograph=False)
def decompose(texts: tf.Tensor) -> tf.Tensor:
    """Converts `texts` (string [N]) to NFD."""
    return _transform_matches(texts, _get_tables().nfd_unstable_pattern, _decompose_code_points)


@tf.function(input_signature=[STRINGS_SPEC], autograph=False)
def compose(texts: tf.Tensor) -> tf.Tensor:
    """Converts `texts` (string [N]) to NFC."""
    return _transform_matches(
        texts,
        _get_tables().nfc_unstable_pattern,
        lambda code_points, row_ids: _compose_code_points(*_decompose_code_points(code_points, row_ids)),
    )


def _transform_matches(
    texts: tf.Tensor, pattern: str, transform: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> tf.Tensor:
    """Applies `transform` to the code points and row ids of the matches of `pattern` in `texts` (string [N]).

    Only the unique matches are decoded, so the cost does not grow with the surrounding text.
    """
    marked_texts = tf.strings.regex_replace(texts, pattern, INVALID_BYTE + rb"\0" + INVALID_BYTE)

    def replace_matches() -> tf.Tensor:
        spans = tf.strings.split(marked_texts, INVALID_BYTE)
        columns = tf.range(tf.size(spans.values, tf.int64)) - tf.gather(spans.row_starts(), spans.value_rowids())
        # Each match is enclosed in markers, so the matches are the odd-numbered spans of a row.
        match_indices = tf.where(columns % 2 == 1)
        unique_matches, inverse_indices = tf.unique(tf.gather_nd(spans.values, match_indices))
        decoded_matches = tf.strings.unicode_decode(unique_matches, "UTF-8")
        code_points, row_ids = transform(decoded_matches.values, decoded_matches.value_rowids())
        replacements = tf.strings.unicode_encode(
            tf.RaggedTensor.from_value_rowids(code_points, row_ids, validate=False), "UTF-8"
        )
        new_spans = tf.tensor_scatter_nd_update(spans.values, match_indices, tf.gather(replacements, inverse_indices))
        return tf.strings.unsorted_segment_join(new_spans, spans.value_rowids(), tf.size(texts))

    return tf.cond(tf.reduce_any(marked_texts != texts), replace_matches, lambda: texts)


def _decompose_code_points(code_points: tf.Tensor, row_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts ragged rows, given as `code_points` (int32 [N]) and `row_ids` (int64 [N]), to NFD."""
    table_indices, is_in_table = _search_sorted_keys(_get_tables().code_points, code_points)
    padded_code_points = tf.pad(
        code_points[:, None], [[0, 0], [0, _MAX_DECOMPOSITION_LENGTH - 1]], constant_values=_PADDING
    )
    decompositions = tf.where(
        is_in_table[:, None], tf.gather(_get_tables().decompositions, table_indices), padded_code_points
    )
    non_padding_indices = tf.where(decompositions >= 0)
    code_points = tf.gather_nd(decompositions, non_padding_indices)
    row_ids = tf.gather(row_ids, non_padding_indices[:, 0])
    # Canonical ordering: stable-sort the combining marks after each starter (a character of class 0) by class.
    classes = _get_combining_classes(code_points)
    starter_ids = tf.cumsum(tf.cast(classes == 0, tf.int64)) + row_ids
    canonical_order = tf.argsort(_COMBINING_CLASS_COUNT * starter_ids + classes, stable=True)
    return tf.gather(code_points, canonical_order), row_ids


def _compose_code_points(code_points: tf.Tensor, row_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts ragged rows in NFD, given as `code_points` (int32 [N]) and `row_ids` (int64 [N]), to NFC.

    Each loop iteration composes every starter with the first following character that it can compose with.
    """

    def compose_pairs(
        _changed: tf.Tensor, code_points: tf.Tensor, row_ids: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        classes = _get_combining_classes(code_points)
        continues_row = row_ids == tf.pad(row_ids, [[1, 0]], constant_values=_PADDING)[:-1]
        is_starter = (classes == 0) | ~continues_row
        # The index of the last starter before each character.
        starter_indices = tf.gather(
            tf.where(is_starter)[:, 0], tf.maximum(tf.cumsum(tf.cast(is_starter, tf.int32), exclusive=True) - 1, 0)
        )
        starters = tf.cast(tf.gather(code_points, starter_indices), tf.int64)
        pair_keys = starters * _PAIR_KEY_BASE + tf.cast(code_points, tf.int64)
        table_indices, is_in_table = _search_sorted_keys(_get_tables().pair_keys, pair_keys)
        previous_classes = tf.pad(classes, [[1, 0]])[:-1]
        is_composable = is_in_table & continues_row & ((previous_classes == 0) | (previous_classes < classes))
        candidate_indices = _select_nonoverlapping_pairs(is_composable, starter_indices, pair_keys)
        first_indices, segment_ids = tf.unique(tf.gather(starter_indices, candidate_indices))
        second_indices = tf.math.segment_min(candidate_indices, segment_ids)
        composites = tf.gather(_get_tables().composites, tf.gather(table_indices, second_indices))
        code_points = tf.tensor_scatter_nd_update(code_points, first_indices[:, None], composites)
        keep_mask = tf.tensor_scatter_nd_update(
            tf.ones_like(continues_row), second_indices[:, None], tf.zeros_like(second_indices, tf.bool)
        )
        return tf.size(second_indices) > 0, code_points[keep_mask], row_ids[keep_mask]

    _, code_points, row_ids = tf.while_loop(
        lambda changed, *_: changed, compose_pairs, (tf.constant(True), code_points, row_ids)
    )
    return code_points, row_ids


def _select_nonoverlapping_pairs(
    is_composable: tf.Tensor, starter_indices: tf.Tensor, pair_keys: tf.Tensor
) -> tf.Tensor:
    """Returns the indices of the characters that may compose with their starters in this iteration.

    Some vowel signs, such as those of Kirat Rai, can be either element of a pair, so pairs can overlap in a chain.
    Such a chain is composed from left to right.

    Args:
        is_composable: bool [N], whether each character can compose with its starter.
        starter_indices: int64 [N], the index of that starter.
        pair_keys: int64 [N], the key of the (starter, character) pair.
    """
    indices = tf.where(is_composable)[:, 0]
    is_chain_head = ~tf.gather(is_composable, tf.gather(starter_indices, indices))
    head_indices = tf.gather(indices[is_chain_head], tf.cumsum(tf.cast(is_chain_head, tf.int32)) - 1)
    has_even_offset = (indices - head_indices) % 2 == 0
    matches_head_pair = tf.gather(pair_keys, indices) == tf.gather(pair_keys, head_indices)
    return indices[has_even_offset & matches_head_pair]


def _get_combining_classes(code_points: tf.Tensor) -> tf.Tensor:
    """Returns the canonical combining classes (int64 [N]) of `code_points` (int32 [N])."""
    table_indices, is_in_table = _search_sorted_keys(_get_tables().code_points, code_points)
    return tf.cast(tf.where(is_in_table, tf.gather(_get_tables().combining_classes, table_indices), 0), tf.int64)


def _search_sorted_keys(keys: np.ndarray, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the insertion index of each of `values` [N] in the sorted `keys` [K], and whether it is a key.

    The last key must be greater than or equal to every value.
    """
    key_tensor = tf.constant(keys)
    indices = tf.searchsorted(key_tensor, values)
    return indices, tf.gather(key_tensor, indices) == values


def _split_composite(composite: str) -> tuple[str, str]:
    """Returns the two characters that compose to `composite`."""
    hex_code_points = unicodedata.decomposition(composite).split()
    if len(hex_code_points) == 2:
        return chr(int(hex_code_points[0], 16)), chr(int(hex_code_points[1], 16))
    # A Hangul syllable is the pair (NFC(jamo[:-1]), jamo[-1]).
    jamo = _to_nfd(composite)
    return _to_nfc(jamo[:-1]), jamo[-1]


def _build_character_class(characters: Iterable[str]) -> str:
    """Returns a regex character class that matches `characters`, written as ranges."""
    ranges = []
    # Within a range of consecutive code points, the code point minus the index is constant.
    for _, group in itertools.groupby(enumerate(sorted(characters)), lambda item: ord(item[1]) - item[0]):
        consecutive_characters = [char for _, char in group]
        ranges.append(f"{consecutive_characters[0]}-{consecutive_characters[-1]}")
    return f"[{''.join(ranges)}]"
