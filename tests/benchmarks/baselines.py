"""Compares a run with a unigram model, and its scores of test sentences with those of shuffled sentences.

python -m tests.benchmarks.baselines RUN
"""

import argparse
import random

import numpy as np

import tf_ptb

_MIN_SENTENCE_WORDS = 8
_MAX_SENTENCE_WORDS = 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    model = tf_ptb.load(parser.parse_args().run)
    from tf_ptb.text.corpus import load_corpus

    ids = load_corpus(model.config, model.vocabulary).ids
    tokens = model.vocabulary.tokens
    smoothed_counts = np.bincount(ids["train"], minlength=len(tokens)) + 1
    unigram_perplexity = np.exp(-np.log(smoothed_counts[ids["test"][1:]] / smoothed_counts.sum()).mean())
    print(f"test perplexity {model.perplexity():.1f}; add-one unigram {unigram_perplexity:.1f}")

    test_text = " ".join(tokens[token_id] for token_id in ids["test"])
    lines = [line.split() for line in test_text.split("<eos>")]
    sentences = [words for words in lines if _MIN_SENTENCE_WORDS <= len(words) <= _MAX_SENTENCE_WORDS]
    rng = random.Random(0)
    original_scores = model.score(" ".join(words) for words in sentences)
    shuffled_scores = model.score(" ".join(rng.sample(words, len(words))) for words in sentences)
    score_pairs = zip(original_scores, shuffled_scores, strict=True)
    accuracy = np.mean([original.log_prob > shuffled.log_prob for original, shuffled in score_pairs])
    print(
        f"{accuracy:.2%} of {len(sentences):,} test sentences of {_MIN_SENTENCE_WORDS} to {_MAX_SENTENCE_WORDS} words "
        "score higher than a random permutation of their words"
    )


if __name__ == "__main__":
    main()
