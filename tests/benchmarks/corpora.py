"""Measures preprocessing and 600 training steps of the `small` preset on synthetic corpora.

python -m tests.benchmarks.corpora [MILLIONS...]
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tf_ptb
from tests.benchmarks.compare import get_peak_memory_gigabytes
from tests.support import use_temporary_cache
from tf_ptb.utils.tensorflow_setup import import_tensorflow

_WIKITEXT_103_VOCAB_SIZE = 267_735
_BASE_VOCAB_SIZE = 25_000
_HELD_OUT_TOKENS = 80_000  # About the size of PTB's validation and test splits.
_WORDS_PER_LINE = 19
_LINES_PER_WRITE = 50_000
_TRAINING_STEPS = 600


def write_corpus(directory, train_token_count, distinct_word_count):
    """Writes three splits of synthetic words with a Zipf distribution, and returns `directory`."""
    directory.mkdir()
    words = np.array([f"w{index:x}" for index in range(distinct_word_count)], object)
    rng = np.random.default_rng(0)
    cumulative_weights = np.cumsum(1 / np.arange(1, distinct_word_count + 1))
    token_counts = {"train": train_token_count, "valid": _HELD_OUT_TOKENS, "test": _HELD_OUT_TOKENS}
    for split, token_count in token_counts.items():
        with (directory / f"{split}.txt").open("w") as file:
            line_count = token_count // (_WORDS_PER_LINE + 1)  # Each line also has an <eos> token.
            for first_line in range(0, line_count, _LINES_PER_WRITE):
                shape = (min(_LINES_PER_WRITE, line_count - first_line), _WORDS_PER_LINE)
                word_indices = np.searchsorted(cumulative_weights, rng.uniform(0, cumulative_weights[-1], shape))
                file.writelines(" ".join(line) + "\n" for line in words[word_indices].tolist())
    return directory


def measure_corpus(config):
    """Loads the corpus without and with the token cache, trains on it, and returns the table cells."""
    import_tensorflow()
    from tf_ptb.text.corpus import load_corpus

    load_seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        corpus = load_corpus(config)
        load_seconds.append(time.perf_counter() - start_time)
    uncached_seconds, cached_seconds = load_seconds
    token_count = sum(map(len, corpus.ids.values()))
    # Page in all of the memory-mapped ids, as a full epoch would.
    corpus.ids["train"].sum()
    words_per_second = tf_ptb.fit(config, quiet=True).words_per_second
    return [
        f"{token_count:,}",
        f"{len(corpus.vocabulary):,}",
        f"{uncached_seconds:.1f}",
        f"{token_count / uncached_seconds:,.0f}",
        f"{cached_seconds:.2f}",
        f"{words_per_second:,.0f}",
        f"{get_peak_memory_gigabytes():.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int, nargs="*", default=[1, 10, 100])
    rows = [
        ("PTB", 0, {}),
        *((f"{millions} million", millions, {}) for millions in parser.parse_args().millions),
        ("10 million, adaptive", 10, {"vocab_size": _WIKITEXT_103_VOCAB_SIZE, "adaptive_softmax": 2000}),
    ]
    print("| corpus | tokens | vocabulary | preprocessing, s | tokens/s | cached, s | training words/s | peak GB |")
    print("|---" * 8 + "|")
    spawn_context = multiprocessing.get_context("spawn")
    for name, millions, overrides in rows:
        with use_temporary_cache() as directory, ProcessPoolExecutor(1, spawn_context) as executor:
            # As in real text, there are more distinct words than vocabulary entries.
            distinct_word_count = 2 * overrides.get("vocab_size", _BASE_VOCAB_SIZE)
            data_path = write_corpus(directory / "text", millions * 10**6, distinct_word_count) if millions else None
            config = tf_ptb.Config(
                data_path=data_path,
                save_path=directory / "run",
                max_steps=_TRAINING_STEPS,
                tokenizer="words" if data_path else "auto",
                **overrides,
            )
            cells = [name, *executor.submit(measure_corpus, config).result()]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
