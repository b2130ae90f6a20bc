"""Loads --data_path as train, valid and test token ids, with their vocabulary and tokenizer."""

import dataclasses
import hashlib
import itertools
import tempfile
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tf_ptb.config import Config
from tf_ptb.errors import UsageError
from tf_ptb.stored_formats import CORPUS_VERSION, evaluates_lines_independently, select_legacy_files
from tf_ptb.text import corpus_analysis, corpus_encoding, splitting, token_cache
from tf_ptb.text.io import ptb, records
from tf_ptb.text.io.files import read_joined_lines
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.io.selection import SPLITS, FileSelection, select_corpus_files
from tf_ptb.text.normalization import LINE_PIPELINES
from tf_ptb.text.token_cache import TokenizedCorpus
from tf_ptb.text.tokenizers import subword_training, subwords
from tf_ptb.text.tokenizers.base import SPACE, Tokenizer
from tf_ptb.text.tokenizers.factory import create_tokenizer
from tf_ptb.text.tokenizers.word_tokenizers import WORD_TOKENIZERS, detect_pretokenized_text
from tf_ptb.text.vocabulary import EncodedText, Vocabulary
from tf_ptb.utils import paths

_DETECTION_SAMPLE_LINES = 10_000
_DETECTION_SAMPLE_CHARACTERS = 100_000
_MAX_SAMPLE_LINES = 100_000
_MAX_SAMPLE_CHARACTERS = 2_000_000
_MAX_UNREPORTED_OVERLAP = 0.1
_SUBWORD_SAMPLE_BYTES = 4_000_000
# Increment when the same files and settings produce different ids, or when the layout of a cache entry changes.
_CACHE_VERSION = 5


@dataclasses.dataclass(frozen=True)
class Corpus(TokenizedCorpus):
    name: str
    tokenizer: Tokenizer
    selection: FileSelection
    version: int  # See stored_formats.CORPUS_VERSION.
    is_shuffled: bool
    notices: list[str]  # Warnings about the text, for the user.

    @property
    def is_presplit(self) -> bool:
        return len(self.selection.files) > 1

    @property
    def has_independent_lines(self) -> bool:
        return evaluates_lines_independently(self.is_shuffled, self.version)

    def get_encoded_split(self, split: str) -> EncodedText:
        return EncodedText(self.ids[split], self.text_stats[split])

    def get_oov_rate(self, split: str) -> float:
        return self.counts[split][self.vocabulary.unk_id] / len(self.ids[split])

    def has_too_few_unknowns(self) -> bool:
        """Returns whether <unk> is rarer in the training split than expected in unseen text.

        The expected count is the number of singletons, which is the Good-Turing estimate.
        """
        counts = self.counts["train"]
        return not self.vocabulary.has_bytes and bool(counts[self.vocabulary.unk_id] < np.sum(counts == 1))

    def mask_singletons(self, ids: np.ndarray, epoch: int) -> np.ndarray:
        """Replaces half of the singleton words in `ids` (int32, any shape) with <unk>, alternating halves by epoch.

        A small corpus would otherwise have no training examples of <unk>.
        """
        is_masked = (self.counts["train"][ids] == 1) & (ids % 2 == epoch % 2)
        return np.where(is_masked, self.vocabulary.unk_id, ids)

    def require_min_tokens(self, min_train_tokens: int) -> None:
        for split in SPLITS:
            min_tokens = min_train_tokens if split == "train" else corpus_encoding.MIN_HELD_OUT_TOKENS
            token_count = len(self.ids[split])
            if token_count < min_tokens:
                hint = "Add text, or lower --batch_size or --num_steps." if split == "train" else "Add text."
                raise UsageError(
                    f"{self.name} has {token_count:,} {split} tokens and needs at least {min_tokens:,}. {hint}"
                )


def load_corpus(
    config: Config,
    vocabulary: Vocabulary | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
    version: int = CORPUS_VERSION,
) -> Corpus:
    """Loads the corpus from the token cache, tokenizing it first on a cache miss.

    Args:
        vocabulary: If None, a vocabulary is built from the training split.
        report_progress: Called with the fraction of the corpus that has been tokenized.
        version: The rules to read by. A resumed run keeps those that it started with.
    """
    data_path = ptb.fetch_ptb() if config.data_path is None else paths.to_local_path(config.data_path)
    options = ReadOptions(config.encoding, config.text_field, config.utterance_ids, is_legacy=version < CORPUS_VERSION)
    selection = select_legacy_files(data_path) if options.is_legacy else select_corpus_files(data_path, options)
    files = selection.files
    sample_lines = _read_sample_lines(next(iter(files.values())), options)
    tokenizer_name = _choose_tokenizer(config, sample_lines, vocabulary)
    notices = list(filter(None, [records.describe_utterance_ids(sample_lines)]))
    is_shuffled = config.shuffle_lines
    has_chosen_order = config.overrides.keys() & {"shuffle_lines", "split"} or "shuffle_lines" in config.layers.run
    if not has_chosen_order and corpus_analysis.is_sorted_list(sample_lines):
        is_shuffled = True
        notices.append("The lines are sorted, so they are shuffled. To keep their order, pass --shuffle_lines=false.")

    def write_cache_entry(entry_directory: Path) -> None:
        with tempfile.TemporaryDirectory(dir=entry_directory) as temp_directory:
            text_paths = splitting.write_normalized_files(
                files, options, is_shuffled, Path(temp_directory), config.text_normalization
            )
            if version > 1:
                text_paths = splitting.split_corpus_file(text_paths, config.split)
            tokenizer_vocabulary = vocabulary or _train_subword_vocabulary(
                tokenizer_name, text_paths["train"], config.vocab_size
            )

            def build_vocabulary(counts: dict[str, int]) -> Vocabulary:
                fixed_tokens = tokenizer_vocabulary.tokens if tokenizer_vocabulary else ()
                return vocabulary or Vocabulary.from_counts(counts, config.vocab_size, fixed_tokens)

            tokenizer = create_tokenizer(tokenizer_name, tokenizer_vocabulary)
            corpus_encoding.encode_files(text_paths, tokenizer, build_vocabulary, entry_directory, report_progress)

    file_hashes = {
        split: [(file.suffixes, records.is_kaldi_directory(file.parent), _hash_file(file)) for file in group]
        for split, group in files.items()
    }
    read_settings = (options, is_shuffled, config.split, version, LINE_PIPELINES[config.text_normalization])
    dependencies = (
        _CACHE_VERSION,
        unicodedata.unidata_version,
        file_hashes,
        read_settings,
        tokenizer_name,
        WORD_TOKENIZERS.get(tokenizer_name),
    )
    cache_key = token_cache.compute_key(dependencies, config.vocab_size)
    tokenized = token_cache.find_entry(cache_key)
    if vocabulary and not (tokenized and tokenized.vocabulary.tokens == vocabulary.tokens):
        cache_key = token_cache.compute_key(dependencies, vocabulary.tokens)
        tokenized = token_cache.find_entry(cache_key)
    if tokenized is None:
        tokenized = token_cache.add_entry(cache_key, write_cache_entry)
    for split, stats in tokenized.text_stats.items():
        if stats.train_overlap > _MAX_UNREPORTED_OVERLAP:
            notices.append(
                f"{stats.train_overlap:.0%} of the {split} split also occurs in the training split, so its metrics "
                "are better than those of new text. Remove the repeated text."
            )

    tokenizer = create_tokenizer(tokenizer_name, tokenized.vocabulary)
    extra_symbols = vocabulary.extra_symbols if vocabulary else ()
    if extra_symbols is not None and isinstance(tokenizer, subwords.SubwordTokenizer):
        new_symbols = corpus_analysis.find_extra_symbols(tokenized.ids["train"], tokenizer, tokenized.vocabulary)
        extra_symbols = (*new_symbols.union(extra_symbols),)
    tokenized = dataclasses.replace(
        tokenized, vocabulary=Vocabulary(tokenized.vocabulary.tokens, extra_symbols, config.text_normalization)
    )
    return Corpus(
        **vars(tokenized),
        name=str(config.data_path or "Penn Treebank"),
        tokenizer=tokenizer,
        selection=selection,
        version=version,
        is_shuffled=is_shuffled,
        notices=notices,
    )


def _choose_tokenizer(config: Config, sample_lines: list[str], vocabulary: Vocabulary | None) -> str:
    """Resolves --tokenizer=auto from the text and from any fixed `vocabulary`."""
    if config.tokenizer != "auto":
        return config.tokenizer
    if vocabulary and vocabulary.has_bytes:
        return "chars" if SPACE in vocabulary.ids else "subword"
    # The last word may be truncated.
    sample = "\n".join(sample_lines[:_DETECTION_SAMPLE_LINES])[:_DETECTION_SAMPLE_CHARACTERS].rsplit(" ", 1)[0]
    if config.text_normalization == "speech":
        sample = LINE_PIPELINES["speech"].apply_steps(sample)
        return detect_pretokenized_text(sample) or ("words" if vocabulary else "subword")
    return detect_pretokenized_text(sample) or ("prose" if vocabulary else "subword")


def _train_subword_vocabulary(tokenizer_name: str, text_path: Path, max_size: int) -> Vocabulary | None:
    """Trains a subword vocabulary on a sample of `text_path`. Returns None for a word tokenizer."""
    if tokenizer_name not in subwords.SPACE_SYMBOLS:
        return None
    sample = splitting.read_sample(text_path, _SUBWORD_SAMPLE_BYTES)
    return Vocabulary(subword_training.learn_tokens(tokenizer_name, sample, text_path.stat().st_size, max_size))


def _read_sample_lines(files: list[Path], options: ReadOptions) -> list[str]:
    lines = []
    character_count = 0
    for line in itertools.islice(read_joined_lines(files, options), _MAX_SAMPLE_LINES):
        lines.append(line)
        character_count += len(line)
        if character_count > _MAX_SAMPLE_CHARACTERS:
            break
    return lines


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
