"""Properties of a corpus that change how it is trained on or reported."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_ptb.text import splitting
from tf_ptb.text.tokenizers.subword_training import MIN_CHARACTER_COUNT
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.typography import MULTI_CHARACTER_VARIANTS
from tf_ptb.text.vocabulary import Vocabulary

# In unsorted text, half of the adjacent lines are in ascending order.
_MIN_ASCENDING_FRACTION = 0.75
_MIN_SORTED_PAIRS = 100
_TIMESTAMP_CHARACTERS = 20
# Shorter lines, such as headings, recur by chance.
_MIN_OVERLAP_LINE_BYTES = 30
_MAX_OVERLAP_LINES = 100_000
_SYMBOL_SAMPLE_CHUNKS = 100
_SYMBOL_SAMPLE_CHUNK_TOKENS = 10_000


def is_sorted_list(lines: Sequence[str]) -> bool:
    """Returns whether `lines` are mostly in alphabetical order. Logs and numbered lines are chronological instead."""
    keys = [line.casefold() for line in lines]
    pairs = [
        (first, second)
        for first, second in itertools.pairwise(keys)
        if first and second and first != second and not any(map(str.isdigit, first[:_TIMESTAMP_CHARACTERS]))
    ]
    if len(pairs) < max(_MIN_SORTED_PAIRS, len(lines) / 2):
        return False
    # A short cycle of lines can be mostly ascending too.
    has_distinct_lines = len(set(keys)) > len(keys) / 2
    return has_distinct_lines and sum(first < second for first, second in pairs) > _MIN_ASCENDING_FRACTION * len(pairs)


def measure_overlap(train_path: Path, held_out_paths: dict[str, Path]) -> dict[str, float]:
    """Returns the fraction of each held-out split's bytes that are in long lines which the training split has too."""
    samples = {}
    for split, path in held_out_paths.items():
        with path.open("rb") as file:
            samples[split] = [line.rstrip(b"\n") for line in itertools.islice(file, _MAX_OVERLAP_LINES)]
    long_lines = {line for lines in samples.values() for line in lines if len(line) >= _MIN_OVERLAP_LINE_BYTES}
    shared_lines: set[bytes] = set()
    for block in splitting.read_blocks(train_path):
        shared_lines |= long_lines.intersection(block.split(b"\n"))
    return {
        split: sum(len(line) for line in lines if line in shared_lines) / max(sum(map(len, lines)), 1)
        for split, lines in samples.items()
    }


def find_extra_symbols(train_ids: np.ndarray, tokenizer: SubwordTokenizer, vocabulary: Vocabulary) -> set[str]:
    """Returns the characters and typographic variants that recur in a sample of `train_ids` but are not tokens."""
    stride = max(len(train_ids) // _SYMBOL_SAMPLE_CHUNKS, _SYMBOL_SAMPLE_CHUNK_TOKENS)
    chunks = (train_ids[start : start + _SYMBOL_SAMPLE_CHUNK_TOKENS] for start in range(0, len(train_ids), stride))
    data = b"".join(b"".join(map(tokenizer.token_bytes.__getitem__, chunk.tolist())) for chunk in chunks)
    text = data.decode("utf-8", "ignore")
    counts = collections.Counter(text) | collections.Counter(
        {variant: text.count(variant) for variant in MULTI_CHARACTER_VARIANTS}
    )
    symbols = {symbol for symbol, count in counts.items() if count >= MIN_CHARACTER_COUNT and symbol.isprintable()}
    return symbols - {" ", *vocabulary.tokens}
