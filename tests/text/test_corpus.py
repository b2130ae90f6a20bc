import random
import unicodedata

import numpy as np
import pytest

from tests.support import generate_corpus_text, make_tiny_config, write_text
from tf_ptb import UsageError
from tf_ptb.text import splitting
from tf_ptb.text.batches import Batches, sample_blocks
from tf_ptb.text.corpus import load_corpus
from tf_ptb.text.io import reading

NORMALIZED_TEXT = generate_corpus_text(20) + "\n" + generate_corpus_text(20, seed=1)


def load_tiny_corpus(path, **overrides):
    config = make_tiny_config(path, None, **overrides)
    corpus = load_corpus(config)
    corpus.require_min_tokens(config.batch_size * (config.num_steps + 1))
    return corpus


def get_tokens(corpus, *splits):
    return [corpus.vocabulary.tokens[i] for split in splits for i in corpus.ids[split]]


@pytest.mark.parametrize("prefix", ["", "ptb."])
def test_load_corpus_builds_vocabulary_from_train_split_only(tmp_path, prefix):
    for split, text in {"train": "a b\nc\n\nb\n", "valid": "a new\n", "test": "newer"}.items():
        write_text(tmp_path / f"{prefix}{split}.txt", text)
    corpus = load_tiny_corpus(tmp_path, batch_size=1)
    assert corpus.vocabulary.tokens == ["<eos>", "b", "a", "c", "<unk>"]
    assert " ".join(get_tokens(corpus, "train")) == "a b <eos> c <eos> <eos> b <eos>"
    assert " ".join(get_tokens(corpus, "valid", "test")) == "a <unk> <eos> <unk> <eos>"
    assert corpus.get_oov_rate("test") == 0.5


def test_mask_singletons_masks_each_singleton_in_alternate_epochs(tmp_path):
    corpus = load_tiny_corpus(write_text(tmp_path / "corpus.txt", "one two three " + "a b\n" * 20))
    masked_ids = [corpus.mask_singletons(corpus.ids["train"], epoch) for epoch in (0, 1)]
    tokens_by_epoch = [[corpus.vocabulary.tokens[i] for i in ids] for ids in masked_ids]
    pairs = [set(pair) for pair in zip(*tokens_by_epoch, strict=True)]
    assert pairs[:3] == [{word, "<unk>"} for word in ("one", "two", "three")]
    assert pairs[3:] == [{token} for token in get_tokens(corpus, "train")[3:]]


def detokenize_splits(corpus):
    """Returns the text of each split. Requires a lossless tokenizer."""
    return [corpus.tokenizer.detokenize(get_tokens(corpus, split)) for split in corpus.ids]


def test_tail_split_divides_single_line_file(tmp_path):
    words = [f"w{i % 37:02}" for i in range(1000)]
    corpus = load_tiny_corpus(write_text(tmp_path / "corpus.txt", " ".join(words)), split="tail")
    assert [len(ids) for ids in corpus.ids.values()] == [901, 51, 51]
    assert [token for token in get_tokens(corpus, "train", "valid", "test") if token != "<eos>"] == words


def test_spread_split_is_uniform_and_independent_of_tokenizer(tmp_path):
    corpus_path = write_text(tmp_path / "corpus.txt", "".join(f"line {index:05} é\n" for index in range(10_000)))
    subwords, characters, words = (
        load_tiny_corpus(corpus_path, tokenizer=name) for name in ("subword", "chars", "words")
    )
    assert detokenize_splits(subwords) == detokenize_splits(characters)
    line_indices = [[int(line.split()[1]) for line in text.splitlines()] for text in detokenize_splits(subwords)]
    assert sorted(sum(line_indices, [])) == list(range(10_000))
    for held_out in line_indices[1:]:
        assert len(held_out) == pytest.approx(500, abs=10)
        assert np.histogram(held_out, 4, (0, 10_000))[0].min() > 80
    bytes_per_line = len("line 00000 é\n".encode())
    expected_byte_counts = [bytes_per_line * len(indices) for indices in line_indices]
    for corpus in (subwords, words):
        assert [stats.byte_count for stats in corpus.text_stats.values()] == expected_byte_counts


def test_spread_split_keeps_long_lines_intact(tmp_path):
    corpus = load_tiny_corpus(write_text(tmp_path / "corpus.txt", ("word " * 200 + "end\n") * 50), tokenizer="chars")
    assert [set(map(len, text.splitlines())) for text in detokenize_splits(corpus)] == [{1003}] * 3


def test_split_corpus_file_preserves_all_characters_of_random_text(tmp_path):
    for seed in range(200):
        rng = random.Random(seed)
        text = "".join(rng.choices(["é", "中", " b", "x\n"], [9, 9, seed % 2, seed % 3 / 9], k=rng.randrange(1, 3000)))
        text_paths = {"whole": write_text(tmp_path / "whole.txt", text + "\n")}
        split_paths = splitting.split_corpus_file(text_paths, rng.choice(["tail", "spread"]))
        actual = "".join(path.read_text(encoding="utf-8") for path in split_paths.values())
        assert sorted(actual.replace("\n", "")) == sorted(text.replace("\n", ""))
        for path in split_paths.values():
            path.unlink()


def test_shuffle_lines_decorrelates_adjacent_lines(tmp_path):
    corpus_path = write_text(tmp_path / "list.txt", "".join(f"{index:04}\n" for index in range(2000)))
    corpus = load_tiny_corpus(corpus_path, tokenizer="chars", shuffle_lines=True)
    line_indices = [int(line) for text in detokenize_splits(corpus) for line in text.split()]
    assert sorted(line_indices) == list(range(2000))
    assert abs(np.corrcoef(line_indices[:-1], line_indices[1:])[0, 1]) < 0.1


@pytest.mark.parametrize("tokenizer", ["auto", "chars", "prose"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\ufeff" + NORMALIZED_TEXT, "utf-8"),
        (NORMALIZED_TEXT.replace("\n", "\r\n"), "utf-8"),
        (NORMALIZED_TEXT.replace("\n", "\r"), "utf-8"),
        (NORMALIZED_TEXT.replace("\n", "  \n"), "utf-8"),
        (NORMALIZED_TEXT.rstrip("\n"), "utf-8"),
        (NORMALIZED_TEXT.replace(" ", "\u00a0"), "utf-8"),
        ("\n \n" + NORMALIZED_TEXT + "\n\t\n\x1a", "utf-8"),
        (unicodedata.normalize("NFD", NORMALIZED_TEXT), "utf-8"),
        (NORMALIZED_TEXT, "utf-16"),
        (NORMALIZED_TEXT, "gb18030"),
    ],
    ids=["BOM", "CRLF", "CR", "trailing spaces", "no last newline", "no-break", "blank ends", "NFD", "utf-16", "gb"],
)
def test_load_corpus_normalizes_encoding_and_whitespace_variants(tmp_path, text, encoding, tokenizer):
    expected = load_tiny_corpus(write_text(tmp_path / "normalized.txt", NORMALIZED_TEXT), tokenizer=tokenizer)
    (tmp_path / "variant.txt").write_bytes(text.encode(encoding))
    actual = load_tiny_corpus(tmp_path / "variant.txt", encoding=encoding, tokenizer=tokenizer)
    assert (actual.vocabulary.tokens, actual.checksums) == (expected.vocabulary.tokens, expected.checksums)


@pytest.mark.parametrize(
    ("line", "encoding"), [("我爱北京", "gbk"), ("café", "cp1252"), ("plain", "utf-16"), ("plain", "utf-16-le")]
)
def test_non_utf8_file_is_rejected_unless_encoding_is_specified(tmp_path, line, encoding):
    (tmp_path / "corpus.txt").write_bytes(f"{line}\n".encode(encoding))
    with pytest.raises(UsageError, match=r"corpus\.txt.*--encoding"):
        load_tiny_corpus(tmp_path / "corpus.txt")
    assert list(reading.read_lines(tmp_path / "corpus.txt", encoding)) == [line]


@pytest.mark.parametrize("text", ["", "one two three four five six seven eight nine ten"])
def test_require_min_tokens_reports_minimum_for_short_corpus(tmp_path, text):
    with pytest.raises(UsageError, match=r"corpus\.txt has \d+ train tokens and needs at least 28\..*--batch_size or"):
        load_tiny_corpus(write_text(tmp_path / "corpus.txt", text))


def test_load_corpus_reports_missing_files_and_overlong_lines(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="missing is not a file or directory"):
        load_tiny_corpus(tmp_path / "missing")
    write_text(tmp_path / "train.txt", generate_corpus_text(seed=9))
    with pytest.raises(UsageError, match=r"is missing valid\.txt, test\.txt"):
        load_tiny_corpus(tmp_path)
    monkeypatch.setattr(reading, "MAX_LINE_CHARACTERS", 10)
    with pytest.raises(UsageError, match="line of over 10 characters"):
        load_tiny_corpus(tmp_path / "train.txt")


def test_get_window_returns_contiguous_rows_including_last_target():
    rng = np.random.default_rng(0)
    for batch_size, num_steps, extra_tokens in rng.integers(1, [9, 9, 200], size=(200, 3)):
        token_count = batch_size * (num_steps + 1) + extra_tokens - 1
        batches = Batches(np.arange(token_count), batch_size, num_steps)
        column_count = token_count // batch_size
        assert batches.steps_per_epoch * num_steps < column_count <= (batches.steps_per_epoch + 1) * num_steps
        first_batch = rng.integers(batches.steps_per_epoch)
        batch_count = rng.integers(1, batches.steps_per_epoch - first_batch + 1)
        row_offsets = column_count * np.arange(batch_size)[:, None]
        expected = row_offsets + first_batch * num_steps + np.arange(batch_count * num_steps + 1)
        np.testing.assert_array_equal(batches.get_window(first_batch, batch_count), expected)


@pytest.mark.parametrize("seed", range(20))
def test_permuted_segments_cover_rows_uniformly_without_repetition(seed):
    rng = np.random.default_rng(seed)
    batch_size, num_steps, column_count = rng.integers([1, 1, 200_000], [4, 99, 400_000])
    epoch_fraction = rng.uniform(0.1, 1)
    batches = Batches(np.arange(batch_size * column_count), batch_size, num_steps)
    step_count = round(epoch_fraction * batches.steps_per_epoch)
    columns = batches.get_window(0, batches.steps_per_epoch, permute_segments=True)[-1] % column_count
    assert len(set(columns)) == len(columns)
    assert np.mean(np.diff(columns) == 1) > 0.99
    for column_slice in (columns[: step_count * num_steps], columns[-step_count * num_steps :]):
        histogram, _ = np.histogram(column_slice, 4, (0, column_count))
        np.testing.assert_allclose(histogram, epoch_fraction * column_count / 4, rtol=0.2)
    window_columns = batches.get_window(step_count - 7, 7, permute_segments=True)[-1] % column_count
    np.testing.assert_array_equal(window_columns, columns[(step_count - 7) * num_steps : step_count * num_steps + 1])


def test_sample_blocks_spans_the_ids_and_keeps_short_input_whole():
    assert sample_blocks(np.arange(102), 3, 2).tolist() == [0, 1, 50, 51, 100, 101]
    assert sample_blocks(np.arange(5), 3, 2).tolist() == [0, 1, 2, 3, 4]
