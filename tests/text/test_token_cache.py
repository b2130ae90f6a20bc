import collections
import os
import stat

import numpy as np
import pytest

from tests.support import generate_corpus_text, make_tiny_config, write_text
from tf_ptb.text import splitting, token_cache
from tf_ptb.text.corpus import load_corpus
from tf_ptb.text.io import reading
from tf_ptb.text.vocabulary import Vocabulary


@pytest.fixture(autouse=True)
def tokens_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/tf_ptb/tokens"


def load_tiny_corpus(path, vocabulary=None, **overrides):
    """Returns the corpus and whether loading it was a cache miss."""
    progress_reports = []
    corpus = load_corpus(make_tiny_config(path, None, **overrides), vocabulary, progress_reports.append)
    return corpus, bool(progress_reports)


def test_cache_is_keyed_by_content_and_settings_and_has_owner_only_permissions(tmp_path, tokens_directory):
    corpus_path = write_text(tmp_path / "corpus.txt", generate_corpus_text())
    original, _ = load_tiny_corpus(corpus_path)
    copy_path = write_text(tmp_path / "copy.txt", generate_corpus_text())
    reloaded, is_cache_miss = load_tiny_corpus(copy_path, original.vocabulary, batch_size=2)
    assert (is_cache_miss, reloaded.checksums, type(reloaded.ids["train"])) == (False, original.checksums, np.memmap)
    assert stat.S_IMODE(tokens_directory.stat().st_mode) == 0o700

    override_cases = [
        {"vocab_size": 9},
        {"tokenizer": "words"},
        {"encoding": "latin-1"},
        {"split": "tail"},
        {"shuffle_lines": True},
        {"vocabulary": Vocabulary(original.vocabulary.tokens[::-1])},
    ]
    for overrides in override_cases:
        assert load_tiny_corpus(corpus_path, **overrides)[0].checksums != original.checksums
    timestamps = corpus_path.stat().st_atime_ns, corpus_path.stat().st_mtime_ns
    os.utime(write_text(corpus_path, generate_corpus_text().replace("sells", "bakes")), ns=timestamps)
    assert "bakes" in load_tiny_corpus(corpus_path)[0].vocabulary.tokens


@pytest.mark.parametrize("name", ["train.ids", "vocab.txt", "text_stats.json", "checksum"])
def test_corrupt_cache_entry_is_rebuilt(corpus_path, tokens_directory, name):
    original, _ = load_tiny_corpus(corpus_path)
    (path,) = tokens_directory.glob(f"*/{name}")
    path.write_bytes(path.read_bytes()[:-6])
    reloaded, is_cache_miss = load_tiny_corpus(corpus_path)
    assert is_cache_miss
    assert reloaded.checksums == original.checksums
    assert reloaded.vocabulary.tokens == original.vocabulary.tokens


def test_cache_evicts_old_entries_and_falls_back_to_temp_directory_when_read_only(
    corpus_path, tokens_directory, monkeypatch
):
    monkeypatch.setattr(token_cache, "_MAX_ENTRIES", 2)
    corpora = [load_tiny_corpus(corpus_path, vocab_size=size)[0] for size in (5, 6, 7)]
    assert len(list(tokens_directory.glob("*/vocab.txt"))) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(corpus_path))
    np.testing.assert_equal(load_tiny_corpus(corpus_path, vocab_size=5)[0].ids, corpora[0].ids)


def test_cache_falls_back_to_temp_directory_when_disk_is_full(corpus_path, tokens_directory, monkeypatch):
    original_write = Vocabulary.write

    def fail_write_in_cache(self, path):
        if tokens_directory in path.parents:
            raise OSError("No space left on device")
        original_write(self, path)

    monkeypatch.setattr(Vocabulary, "write", fail_write_in_cache)
    assert len(load_tiny_corpus(corpus_path)[0].ids["train"]) > 1000


def test_encoding_in_small_blocks_matches_tokenizing_entire_text(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_LINES", 7)
    monkeypatch.setattr(splitting, "_BYTES_PER_BLOCK", 300)
    monkeypatch.setattr(token_cache, "_IDS_PER_READ", 13)
    text = generate_corpus_text(200)
    corpus, _ = load_tiny_corpus(write_text(tmp_path / "corpus.txt", text), tokenizer="words", split="tail")
    expected_tokens = text.replace("\n", " <eos> ").split()
    assert [corpus.vocabulary.tokens[i] for i in np.concatenate(list(corpus.ids.values()))] == expected_tokens
    counts = collections.Counter(expected_tokens[: len(corpus.ids["train"])])
    assert corpus.counts["train"].tolist() == [counts[token] for token in corpus.vocabulary.tokens]
