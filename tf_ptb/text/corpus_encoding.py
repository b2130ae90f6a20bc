"""Encodes normalized text files as files of token ids, in memory proportional to the number of unique tokens."""

import collections
import itertools
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tf_ptb import stored_formats
from tf_ptb.text import corpus_analysis, splitting, token_cache
from tf_ptb.text.io import reading
from tf_ptb.text.io.selection import SPLITS, UNSPLIT
from tf_ptb.text.token_cache import ID_DTYPE, read_ids
from tf_ptb.text.tokenizers.base import EOS, Tokenizer, count_token_bytes
from tf_ptb.text.vocabulary import TextStats, Vocabulary

MIN_HELD_OUT_TOKENS = 2


def encode_files(
    text_paths: dict[str, Path],
    tokenizer: Tokenizer,
    build_vocabulary: Callable[[dict[str, int]], Vocabulary],
    output_directory: Path,
    report_progress: Callable[[float], None],
) -> None:
    """Tokenizes `text_paths` and writes a token cache entry to `output_directory`.

    Args:
        text_paths: The normalized text file of each split, or one `UNSPLIT` file to split by token count.
        build_vocabulary: Called with the count of each token in the training split.
        report_progress: Called with the fraction of the bytes that have been tokenized.
    """
    # Final ids depend on the token counts, so the first pass assigns provisional ids in order of first occurrence.
    provisional_ids: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    provisional_path = output_directory / "provisional.ids"
    byte_counts = {split: path.stat().st_size for split, path in text_paths.items()}
    total_bytes = sum(byte_counts.values())
    token_ranges = {}
    with provisional_path.open("wb") as output:
        processed_bytes = 0
        for split, path in text_paths.items():
            start_offset = output.tell()
            for block in splitting.read_blocks(path):
                tokens = tokenizer.tokenize(block.decode())
                output.write(np.fromiter(map(provisional_ids.__getitem__, tokens), ID_DTYPE, len(tokens)).data)
                processed_bytes += len(block)
                report_progress(processed_bytes / total_bytes)
            token_ranges[split] = range(start_offset // ID_DTYPE.itemsize, output.tell() // ID_DTYPE.itemsize)
    if UNSPLIT in text_paths:
        is_eos = np.concatenate(
            [np.zeros(0, bool), *(chunk == provisional_ids[EOS] for chunk in read_ids(provisional_path))]
        )
        line_offsets = splitting.find_line_offsets(text_paths[UNSPLIT])
        token_ranges, byte_counts = stored_formats.split_by_token_count(is_eos, line_offsets)

    counts = {split: np.zeros(len(provisional_ids), np.int64) for split in SPLITS}
    for split in SPLITS:
        for chunk in read_ids(provisional_path, token_ranges[split]):
            np.add.at(counts[split], chunk, 1)
    composed_tokens = (unicodedata.normalize("NFC", token) for token in provisional_ids)
    train_counts = dict(zip(composed_tokens, counts["train"].tolist(), strict=True))
    vocabulary = build_vocabulary(train_counts)

    # Both arrays are indexed by provisional id.
    id_list, oov_log_probs = vocabulary.tokens_to_ids(list(provisional_ids))
    final_ids = np.array(id_list, ID_DTYPE)
    token_byte_counts = np.array([count_token_bytes([token]) for token in provisional_ids], np.int64)
    overlaps = {}
    if UNSPLIT not in text_paths:
        overlaps = corpus_analysis.measure_overlap(
            text_paths["train"], {split: text_paths[split] for split in SPLITS[1:]}
        )
    text_stats = {}
    for split, token_range in token_ranges.items():
        with token_cache.get_ids_path(output_directory, split).open("wb") as output:
            for chunk in read_ids(provisional_path, token_range):
                output.write(final_ids[chunk].data)
        # The sum has one term, or none if the split is empty.
        first_log_prob = sum(float(oov_log_probs[chunk[0]]) for chunk in read_ids(provisional_path, token_range[:1]))
        total_log_prob = float(counts[split] @ oov_log_probs.astype(np.float64))
        byte_count = min(byte_counts[split], max(int(counts[split] @ token_byte_counts), 1))
        text_sha256 = reading.hash_content(text_paths[split]).hex() if split in overlaps else ""
        text_stats[split] = TextStats(byte_count, total_log_prob, first_log_prob, overlaps.get(split, 0.0), text_sha256)
    token_cache.write_metadata(output_directory, vocabulary, text_stats)
    provisional_path.unlink()
