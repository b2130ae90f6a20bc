"""Writes the train, valid and test splits as normalized text files, before tokenization."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tf_ptb.text.io import reading
from tf_ptb.text.io.files import read_joined_lines
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.io.selection import SPLITS, UNSPLIT
from tf_ptb.text.normalization import LINE_PIPELINES

# The text is divided into cycles of this many equal partitions. Validation and test each get one partition per cycle.
PARTITION_COUNT = 20
# For each --split strategy, the partition indices at which a split starts. `tail` has one cycle; `spread` has many.
_SPLIT_LAYOUTS = {
    "tail": {0: "train", 18: "valid", 19: "test"},
    "spread": {0: "train", 6: "valid", 7: "train", 15: "test", 16: "train"},
}
# `spread` uses sqrt(file size in bytes) / _CYCLE_DIVISOR cycles, up to _MAX_CYCLES.
_CYCLE_DIVISOR = 40
_MAX_CYCLES = 100
# A boundary moves back to the start of a line by at most file size / PARTITION_COUNT, clamped to this range.
_MIN_LOOKBACK_BYTES = 100
_MAX_LOOKBACK_BYTES = 10_000
# One character and a line feed.
_MIN_SEGMENT_BYTES = 2
_BYTES_PER_BLOCK = 500_000
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SHUFFLE_SEED = 0


def write_normalized_files(
    files: dict[str, list[Path]],
    options: ReadOptions,
    shuffle_lines: bool,
    output_directory: Path,
    text_normalization: str = "none",
) -> dict[str, Path]:
    """Concatenates each list in `files` into one normalized file with LF line terminators, and returns the paths."""
    normalization = LINE_PIPELINES[text_normalization]
    output_paths = {split: output_directory / f"{split}.txt" for split in files}
    for split, path in output_paths.items():
        with path.open("wb") as output:
            lines = read_joined_lines(files[split], options)
            for block in reading.group_into_blocks(lines):
                output.write(normalization.apply_steps("\n".join([*block, ""])).encode())
        if shuffle_lines:
            _shuffle_lines(path)
    return output_paths


def split_corpus_file(text_paths: dict[str, Path], strategy: str) -> dict[str, Path]:
    """Splits the `UNSPLIT` file into train, valid and test files, and returns their paths.

    `strategy` is the value of --split. If `text_paths` is already split, it is returned unchanged.
    """
    if UNSPLIT not in text_paths:
        return text_paths
    source_path = text_paths[UNSPLIT]
    output_paths = {split: source_path.with_stem(split) for split in SPLITS}
    file_size = source_path.stat().st_size
    cycle_count = 1 if strategy == "tail" else _count_cycles(source_path, file_size)
    lookback_bytes = min(max(file_size // PARTITION_COUNT, _MIN_LOOKBACK_BYTES), _MAX_LOOKBACK_BYTES)
    segments = [
        (cycle * PARTITION_COUNT + partition, split)
        for cycle in range(cycle_count)
        for partition, split in _SPLIT_LAYOUTS[strategy].items()
    ]
    with source_path.open("rb") as source:
        boundaries = [file_size]
        for first_partition, _ in reversed(segments):
            target_offset = file_size * first_partition // (cycle_count * PARTITION_COUNT)
            max_offset = boundaries[-1] - _MIN_SEGMENT_BYTES
            boundaries.append(_find_boundary(source, min(target_offset, max_offset), lookback_bytes))
        boundaries.reverse()
        for path in output_paths.values():
            path.touch()
        source.seek(0)
        for (_, split), (start, end) in zip(segments, itertools.pairwise(boundaries), strict=True):
            with output_paths[split].open("ab") as output:
                _copy_segment(source, output, end - start)
    return output_paths


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yields a file in blocks of about `_BYTES_PER_BLOCK` bytes that end at line boundaries."""
    with path.open("rb") as file:
        while block := file.read(_BYTES_PER_BLOCK) + file.readline():
            yield block


def read_sample(path: Path, sample_bytes: int, chunk_count: int = 100) -> str:
    """Returns about `sample_bytes` bytes of text, from `chunk_count` evenly spaced offsets in the file."""
    file_size = path.stat().st_size
    if file_size <= sample_bytes:
        return path.read_bytes().decode("utf-8")
    with path.open("rb") as file:
        chunks = []
        for chunk_index in range(chunk_count):
            file.seek(chunk_index * file_size // chunk_count)
            chunks.append(file.read(sample_bytes // chunk_count).decode("utf-8", "ignore"))
    return "\n".join(chunks)


def _count_cycles(text_path: Path, file_size: int) -> int:
    """Returns the number of cycles for --split=spread.

    More held-out segments represent the corpus better, but longer ones correlate less with adjacent training text.
    """
    cycle_count = min(round(math.sqrt(file_size) / _CYCLE_DIVISOR), _MAX_CYCLES)
    line_count = sum(block.count(b"\n") for block in read_blocks(text_path))
    # Each partition needs a complete line, unless the lines are so long that they must be split anyway.
    if file_size < line_count * _MAX_LOOKBACK_BYTES:
        cycle_count = min(cycle_count, line_count // PARTITION_COUNT)
    return max(cycle_count, 1)


def _find_boundary(file: BinaryIO, offset: int, lookback_bytes: int) -> int:
    """Returns the byte offset of a split boundary at or before `offset`.

    Prefers a line start within `lookback_bytes`, then a word boundary, then the start of a UTF-8 character.
    """
    window_start = max(offset - lookback_bytes, 0)
    file.seek(window_start)
    window = file.read(max(offset, 0) - window_start + 1)
    newline_index = window.rfind(b"\n", 0, -1)
    if newline_index >= 0:
        return window_start + newline_index + 1
    if window_start == 0:
        return 0
    space_index = window.rfind(b" ")
    if space_index >= 0:
        return window_start + len(window[:space_index].rstrip(b" "))
    return window_start + len(window.rstrip(_UTF8_CONTINUATION_BYTES)) - 1


def _copy_segment(source: BinaryIO, output: BinaryIO, byte_count: int) -> None:
    """Copies `byte_count` bytes, and appends a line feed if they end inside a line."""
    block = b"\n"
    for offset in range(0, byte_count, _BYTES_PER_BLOCK):
        block = source.read(min(_BYTES_PER_BLOCK, byte_count - offset))
        output.write(block)
    if not block.endswith(b"\n"):
        output.write(b"\n")


def find_line_offsets(path: Path) -> np.ndarray:
    """Returns 0 and the byte offset after each line, as int64 [lines + 1]."""
    line_offsets = [np.zeros(1, np.int64)]
    block_offset = 0
    for block in read_blocks(path):
        line_offsets.append(block_offset + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        block_offset += len(block)
    return np.concatenate(line_offsets)


def _shuffle_lines(path: Path) -> None:
    """Shuffles a file's lines. The order is independent of --seed, so that all runs have the same held-out lines."""
    line_offsets = find_line_offsets(path)
    unshuffled_path = path.rename(path.with_suffix(".ordered"))
    with unshuffled_path.open("rb", buffering=0) as source, path.open("wb") as output:
        # RandomState's output is guaranteed to be stable across NumPy versions.
        for line_index in np.random.RandomState(_SHUFFLE_SEED).permutation(len(line_offsets) - 1):
            source.seek(line_offsets[line_index])
            output.write(source.read(line_offsets[line_index + 1] - line_offsets[line_index]))
    unshuffled_path.unlink()
