"""Evaluates a run on downstream tasks built from its test split: python -m tests.benchmarks.jobs RUN JOB..."""

import argparse
import collections
import functools
import random
import re
import statistics
import string
import time

import numpy as np

import tf_ptb

_WORD_PATTERN = re.compile(r"[A-Za-z]+(?:['-][A-Za-z]+)*")
_MIN_SENTENCE_WORDS = 4

_KEYSTROKE_COUNT = 12_000
_SUGGESTION_COUNT = 3
_LATENCY_PROMPT_WORDS = (5, 5000)
_LATENCY_INPUT_WORDS = 60


@functools.cache
def load_split_text(model, split):
    from tf_ptb.text.corpus import load_corpus

    ids = load_corpus(model.config, model.vocabulary, version=model._source.metadata.corpus_version).ids[split]
    tokens = [model.vocabulary.tokens[token_id] for token_id in ids]
    if model.vocabulary.has_bytes:
        return model.detokenize(tokens)
    return " ".join(tokens).replace(" <eos> ", "\n").removesuffix(" <eos>")


def load_sentences(model, split="test"):
    """Returns the words of each line of `split` that has at least `_MIN_SENTENCE_WORDS` words."""
    lines = map(str.split, load_split_text(model, split).splitlines())
    return [words for words in lines if len(words) >= _MIN_SENTENCE_WORDS]


def compute_log_probs(model, sentences):
    return np.array([score.log_prob for score in model.score(map(" ".join, sentences))])


def misspell_word(word, rng):
    """Returns `word` with one random substitution, deletion, insertion or transposition."""
    index = rng.randrange(len(word))
    letter = rng.choice(string.ascii_lowercase)
    prefix = word[:index]
    suffix = word[index:]
    edits = [
        prefix + letter + suffix[1:],
        prefix + suffix[1:],
        prefix + letter + suffix,
        prefix + suffix[1:2] + suffix[0] + suffix[2:],
    ]
    return rng.choice([edit for edit in edits if edit and edit != word])


def misspell_random_word(words, rng):
    # "N" is PTB's placeholder for numbers.
    alphabetic_indices = [index for index, word in enumerate(words) if word.isalpha() and word != "N"]
    index = rng.choice(alphabetic_indices or [0])
    return [*words[:index], misspell_word(words[index], rng), *words[index + 1 :]]


def randomize_letters(words, rng):
    return ["".join(rng.choices(string.ascii_lowercase, k=len(word))) for word in words]


def evaluate_spelling(model, options):
    """Prints how often a sentence scores higher than a corrupted copy of it."""
    sentences = load_sentences(model)
    rng = random.Random(0)
    log_probs = compute_log_probs(model, sentences)
    corruptions = {"a copy with one misspelled word": misspell_random_word, "random letters": randomize_letters}
    for description, corrupt_sentence in corruptions.items():
        corrupted_log_probs = compute_log_probs(model, [corrupt_sentence(words, rng) for words in sentences])
        accuracy = np.mean(log_probs > corrupted_log_probs)
        print(f"{accuracy:.2%} of {len(sentences):,} sentences score higher than {description}")


def evaluate_filtering(model, options):
    """Prints the precision of selecting in-domain lines by bits per byte, among foreign and random lines."""
    foreign_lines = options.foreign.read().splitlines()
    sentences = load_sentences(model)[: len(foreign_lines)]
    in_domain_count = len(sentences)
    rng = random.Random(0)
    lines = [
        *map(" ".join, sentences),
        *foreign_lines[:in_domain_count],
        *(" ".join(randomize_letters(words, rng)) for words in sentences),
    ]
    selected_indices = np.argsort([score.bits_per_byte for score in model.score(lines)])[:in_domain_count]
    precision = np.mean(selected_indices < in_domain_count)
    print(f"{precision:.2%} of the third of {len(lines):,} lines with the lowest bits per byte are in-domain")


def count_saved_keystrokes(text, suggest_words):
    """Counts the keystrokes that `suggest_words(word_start, cursor)` saves in typing `text`.

    Accepting a suggestion costs one keystroke, and also inserts the space after the word.
    """
    saved_count = 0
    for match in _WORD_PATTERN.finditer(text):
        for cursor in range(match.start(), match.end()):
            if match[0] in suggest_words(match.start(), cursor):
                saved_count += match.end() - cursor - 1
                if text.startswith(" ", match.end()):
                    saved_count += 1
                break
    return saved_count


def evaluate_keystroke_savings(model, options):
    """Prints the keystroke savings of autocomplete by the model and by word frequency."""
    word_counts = collections.Counter(_WORD_PATTERN.findall(load_split_text(model, "train")))
    words_by_frequency = [word for word, _ in word_counts.most_common()]
    text = load_split_text(model, "test")[:_KEYSTROKE_COUNT]

    @functools.cache
    def complete_prefix(prefix):
        return [word for word in words_by_frequency if word.startswith(prefix)][:_SUGGESTION_COUNT]

    def suggest_by_frequency(word_start, cursor):
        return complete_prefix(text[word_start:cursor])

    def suggest_by_model(word_start, cursor):
        return [word for word, _ in model.suggest(text[:cursor])]

    for name, suggest_words in {"suggest": suggest_by_model, "word frequency": suggest_by_frequency}.items():
        saved_count = count_saved_keystrokes(text, suggest_words)
        print(f"{name} saves {saved_count / len(text):.1%} of {len(text):,} keystrokes")


def measure_suggest_latency(model, options):
    """Prints the latency of `suggest` per keystroke, after a short and a long prompt."""
    words = load_split_text(model, "test").replace("<unk>", "").split()
    for word_count in _LATENCY_PROMPT_WORDS:
        prompt = " ".join(words[:word_count])
        model.suggest(prompt + " a")  # Warm up, and prefill the prompt.
        milliseconds = []
        for character in " " + " ".join(words[word_count : word_count + _LATENCY_INPUT_WORDS]):
            prompt += character
            start_time = time.perf_counter()
            model.suggest(prompt)
            milliseconds.append(1000 * (time.perf_counter() - start_time))
        print(
            f"after {word_count:,} words: median {statistics.median(milliseconds):.1f} ms, "
            f"mean {statistics.mean(milliseconds):.1f}, 95th percentile {np.percentile(milliseconds, 95):.1f}"
        )


_JOBS = {
    "spelling": evaluate_spelling,
    "filtering": evaluate_filtering,
    "keystrokes": evaluate_keystroke_savings,
    "latency": measure_suggest_latency,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("jobs", nargs="+", choices=_JOBS)
    parser.add_argument(
        "--foreign", type=argparse.FileType(encoding="utf-8"), help="for filtering: a file of lines in another language"
    )
    options = parser.parse_args()
    model = tf_ptb.load(options.run)
    for name in options.jobs:
        _JOBS[name](model, options)


if __name__ == "__main__":
    main()
