"""The run directory's format version, and everything that exists only to open or resume older formats."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf_ptb.config import Config
from tf_ptb.config.field_specs import get_field_specs
from tf_ptb.errors import UsageError
from tf_ptb.text.io import reading, selection
from tf_ptb.text.io.selection import SPLITS, UNSPLIT, FileSelection
from tf_ptb.text.tokenizers.base import EOS, SPACE
from tf_ptb.text.tokenizers.pipeline import Pipeline, Rewrite
from tf_ptb.text.tokenizers.word_tokenizers import BOUNDARY_REWRITE, CLEANUP_STEPS, WordTokenizer, build_split_rewrite
from tf_ptb.text.typography import MULTI_CHARACTER_VARIANTS
from tf_ptb.utils import atomic

FORMAT_VERSION = 7
# A run keeps the rules that its corpus was first read by, as `corpus_version` in config.json:
# 1 (formats 1 to 3) splits a single file after tokenizing it, and otherwise equals 2;
# 2 (formats 4 and 5) skips fewer files, does not separate records, and evaluates shuffled lines as one stream.
CORPUS_VERSION = 3
_SETTINGS_BEFORE_FORMAT_4 = {"split": "tail", "text_field": ""}
# Before format 4, the last two twentieths of a single file's tokens were the validation and test splits.
_TOKENS_PER_HELD_OUT_TOKEN = 20
_MIN_HELD_OUT_TOKENS = 2
_ROOT_EVENT_FILE_TAG = b"final/test_perplexity"
_ROOT_EVENT_FILE_HEADER_BYTES = 4096

# Before format 4, `chars` had no byte tokens and worked as a word-level tokenizer does.
LEGACY_CHARS_TOKENIZER = WordTokenizer(
    "chars",
    Pipeline(*CLEANUP_STEPS, Rewrite(" ", SPACE), BOUNDARY_REWRITE, build_split_rewrite(SPACE)),
    Pipeline(Rewrite(" ", ""), Rewrite(SPACE, " "), Rewrite(EOS, "\n")),
)


def migrate_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Converts the contents of a config.json of any supported format to the current format."""
    if stored["format_version"] < 4:
        settings = _SETTINGS_BEFORE_FORMAT_4 | stored["settings"]
        stored = stored | {"settings": settings, "given": {}, "cut_by_tokens": True}
    if stored["format_version"] < 6:
        settings = stored["settings"]
        stored = stored | {
            "settings": {"permute_segments": settings["total_epoch"] < 1} | settings,
            "corpus_version": 1 if stored["cut_by_tokens"] else 2,
            # Fine-tuning may have taught the model any character, as bytes.
            "extra_symbols": None if settings.get("init_from") else list(MULTI_CHARACTER_VARIANTS),
        }
    # A field that is newer than the run takes its default, not the current preset's value.
    defaults = {name: spec.default for name, (_, spec) in get_field_specs(Config).items()}
    return stored | {"settings": defaults | stored["settings"]}


def evaluates_lines_independently(shuffle_lines: bool, corpus_version: int) -> bool:
    """Returns whether each line of a text is evaluated from a zero state, as `score` does it."""
    return shuffle_lines and corpus_version > 2


def select_legacy_files(path: Path) -> FileSelection:
    """Returns the files that corpus versions 1 and 2 read: all but hidden files, runs and compressed namesakes."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. If the corpus has moved, pass --data_path, or a FILE to evaluate.")
    split_sets = selection.group_entries_by_pattern(_list_legacy_entries(path)) if path.is_dir() else {}
    pattern = selection.find_complete_pattern(split_sets, path)
    entries = split_sets[pattern] if pattern else {UNSPLIT: [path]}
    splits = SPLITS if pattern else [UNSPLIT]
    return FileSelection(
        {split: [file for entry in entries[split] for file in _walk_legacy_files(entry)] for split in splits}
    )


def _walk_legacy_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif not selection.is_run_directory(path):
        for entry in itertools.filterfalse(selection.is_symlink_cycle, _list_legacy_entries(path)):
            yield from _walk_legacy_files(entry)


def _list_legacy_entries(directory: Path) -> list[Path]:
    names = itertools.filterfalse(selection.HIDDEN_NAME_REGEX.search, atomic.list_entry_names(directory))
    # In reverse order, an uncompressed file comes last and replaces its compressed namesakes in the dict.
    entries = {reading.get_uncompressed_name(name): directory / name for name in sorted(names, reverse=True)}
    return sorted(entries.values())


def split_by_token_count(is_eos: np.ndarray, line_offsets: np.ndarray) -> tuple[dict[str, range], dict[str, int]]:
    """Returns the token range and the byte count of each split, for a run of corpus version 1.

    `is_eos` is bool [tokens], and `line_offsets`, [lines + 1], are in bytes. The bytes of a line that spans two splits
    are divided in proportion to its tokens.
    """
    token_count = len(is_eos)
    held_out_count = max(token_count // _TOKENS_PER_HELD_OUT_TOKEN, _MIN_HELD_OUT_TOKENS)
    boundaries = [0, max(token_count - 2 * held_out_count, 0), max(token_count - held_out_count, 0), token_count]
    line_token_offsets = np.concatenate([[0], np.flatnonzero(is_eos) + 1])
    byte_boundaries = np.interp(boundaries, line_token_offsets[-len(line_offsets) :], line_offsets)
    byte_counts = np.diff(byte_boundaries.round().astype(int)).clip(min=1).tolist()
    token_ranges = itertools.starmap(range, itertools.pairwise(boundaries))
    return dict(zip(SPLITS, token_ranges, strict=True)), dict(zip(SPLITS, byte_counts, strict=True))


def is_legacy_root_event_file(path: Path) -> bool:
    """Returns whether `path` is the HParams event file of formats 1 to 3, whose name has no suffix to identify it."""
    with path.open("rb") as file:
        return _ROOT_EVENT_FILE_TAG in file.read(_ROOT_EVENT_FILE_HEADER_BYTES)
