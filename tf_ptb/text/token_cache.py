"""Caches tokenized corpora on disk. Each entry is a directory named by a hash of the tokenization's inputs."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from tf_ptb.text.io.selection import SPLITS
from tf_ptb.text.vocabulary import TextStats, Vocabulary
from tf_ptb.utils import atomic, cache

ID_DTYPE = np.dtype("<i4")
_MAX_ENTRIES = 8
_KEY_LENGTH = 32
_ENTRY_GLOB = "[0-9a-f]" * _KEY_LENGTH
_IDS_PER_READ = 1_000_000
_VOCABULARY_FILENAME = "vocab.txt"
_TEXT_STATS_FILENAME = "text_stats.json"
_CHECKSUM_FILENAME = "checksum"


@dataclasses.dataclass(frozen=True)
class TokenizedCorpus:
    """The contents of a cache entry. Each dict is keyed by split."""

    vocabulary: Vocabulary
    ids: dict[str, np.ndarray]  # int32 [tokens], memory-mapped
    counts: dict[str, np.ndarray]  # int64 [V]
    checksums: dict[str, str]  # SHA-256 of the ids, so independent of the source file's encoding and format
    text_stats: dict[str, TextStats]


def compute_key(*dependencies: object) -> str:
    return hashlib.sha256(ascii(dependencies).encode()).hexdigest()[:_KEY_LENGTH]


def find_entry(key: str) -> TokenizedCorpus | None:
    """Returns the entry for `key`, or None if it is missing or corrupt."""
    return _read_verified_entry(cache.get_cache_directory() / "tokens" / key)


def add_entry(key: str, write_entry: Callable[[Path], None]) -> TokenizedCorpus:
    """Creates and returns the entry for `key`, evicting the least recently used entries beyond `_MAX_ENTRIES`.

    `write_entry` receives an empty directory. It must call `write_metadata` and write each split's `get_ids_path`.
    """

    def create_entry(cache_directory: Path) -> TokenizedCorpus:
        tokens_directory = cache_directory / "tokens"
        # Owner-only permissions, because the entries contain the user's text.
        tokens_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry_directory = tokens_directory / key
        with filelock.FileLock(tokens_directory / ".lock"):
            # Another process may have created the entry while this one waited for the lock.
            if corpus := _read_verified_entry(entry_directory):
                return corpus
            atomic.remove_temp_files(tokens_directory)
            newest_first = sorted(tokens_directory.glob(_ENTRY_GLOB), key=lambda path: -path.stat().st_mtime)
            for stale_directory in newest_first[_MAX_ENTRIES - 1 :]:
                shutil.rmtree(stale_directory, ignore_errors=True)
            with atomic.write_directory_atomically(entry_directory) as temp_directory:
                write_entry(temp_directory)
                (temp_directory / _CHECKSUM_FILENAME).write_bytes(_compute_checksum(_read_entry(temp_directory)))
            return _read_entry(entry_directory)

    return cache.run_with_cache_directory(create_entry)


def write_metadata(entry_directory: Path, vocabulary: Vocabulary, text_stats: dict[str, TextStats]) -> None:
    vocabulary.write(entry_directory / _VOCABULARY_FILENAME)
    (entry_directory / _TEXT_STATS_FILENAME).write_text(json.dumps(text_stats))


def get_ids_path(entry_directory: Path, split: str) -> Path:
    return entry_directory / f"{split}.ids"


def read_ids(path: Path, token_range: range | None = None) -> Iterator[np.ndarray]:
    """Yields the ids in `token_range` (by default the entire file) as int32 chunks.

    Unlike the pages of a memory map, the chunks do not stay in the process's resident memory.
    """
    if token_range is None:
        token_range = range(path.stat().st_size // ID_DTYPE.itemsize)
    for start in token_range[::_IDS_PER_READ]:
        id_count = min(_IDS_PER_READ, token_range.stop - start)
        yield np.fromfile(path, ID_DTYPE, id_count, offset=start * ID_DTYPE.itemsize)


def _read_verified_entry(entry_directory: Path) -> TokenizedCorpus | None:
    try:
        corpus = _read_entry(entry_directory)
        if _compute_checksum(corpus) != (entry_directory / _CHECKSUM_FILENAME).read_bytes():
            return None
    except OSError, ValueError, KeyError, TypeError:
        return None
    # Eviction orders the entries by modification time.
    with contextlib.suppress(OSError):
        entry_directory.touch()
    return corpus


def _compute_checksum(corpus: TokenizedCorpus) -> bytes:
    return hashlib.sha256(json.dumps([corpus.checksums, corpus.vocabulary.tokens, corpus.text_stats]).encode()).digest()


def _read_entry(entry_directory: Path) -> TokenizedCorpus:
    vocabulary = Vocabulary.read(entry_directory / _VOCABULARY_FILENAME)
    stored_stats = json.loads((entry_directory / _TEXT_STATS_FILENAME).read_bytes())
    text_stats = {split: TextStats(*stored_stats[split]) for split in SPLITS}
    corpus = TokenizedCorpus(vocabulary, ids={}, counts={}, checksums={}, text_stats=text_stats)
    for split in SPLITS:
        ids_path = get_ids_path(entry_directory, split)
        digest = hashlib.sha256()
        counts = np.zeros(len(vocabulary), np.int64)
        for ids in read_ids(ids_path):
            digest.update(ids.data)
            counts += np.bincount(ids.clip(0, len(vocabulary) - 1), minlength=len(vocabulary))
        # An empty file cannot be memory-mapped.
        corpus.ids[split] = np.memmap(ids_path, ID_DTYPE, "r") if counts.any() else np.zeros(0, ID_DTYPE)
        corpus.counts[split] = counts
        corpus.checksums[split] = digest.hexdigest()
    return corpus
