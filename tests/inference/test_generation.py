"""Next-token prediction, sampling and beam search."""

import collections
import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_ptb
from tests.support import (
    compute_reference_log_probs,
    compute_reference_token_log_probs,
    generate_from_saved_model,
    make_tiny_config,
    train_without_export,
    write_text,
)
from tf_ptb import UsageError
from tf_ptb.config import Decoding
from tf_ptb.export.saved_model import array_ops as graph_array_ops
from tf_ptb.inference import decoding
from tf_ptb.utils import array_ops


def test_predict_matches_numpy_and_depends_on_prompt(model):
    distributions = []
    for prompt in ["", "The baker", "Zoë sells the bread.\nA sailor counts"]:
        ids = [model.vocabulary.tokens.index(token) for token in ["<eos>", *model.tokenize(prompt)]]
        expected = np.exp(compute_reference_log_probs(model.network.get_parameters(), ids)[-1])
        predictions = model.predict(prompt, top_k=10**6)
        assert dict(predictions) == pytest.approx(dict(zip(model.vocabulary.tokens, expected, strict=True)), rel=1e-4)
        assert predictions == sorted(predictions, key=lambda prediction: -prediction.probability)
        distributions.append(expected)
    assert all(np.abs(left - right).sum() > 0.5 for left, right in itertools.combinations(distributions, 2))


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 2.5}, {"top_k": 3}, {"top_p": 0.6}, {"temperature": 3, "top_k": 12, "top_p": 0.7}],
    ids=str,
)
def test_sampled_frequencies_match_predicted_distribution(model, options):
    sample_count = 10_000
    predictions = [prediction for prediction in model.predict("Zoë sells", 1000) if prediction.token != "<unk>"]
    tokens, probabilities = zip(*predictions, strict=True)
    weights = np.array(probabilities) ** (1 / options.get("temperature", 1))
    preceding_mass = (np.cumsum(weights) - weights) / weights.sum()
    weights[preceding_mass >= options.get("top_p", 1)] = 0
    weights[options.get("top_k", len(tokens)) :] = 0
    expected_counts = weights * sample_count / weights.sum()
    samples = model.continuations("Zoë sells", max_tokens=1, num_samples=sample_count, seed=1, **options)
    counts = collections.Counter(sample.tokens[0] for sample in samples)
    assert counts.keys() <= {token for token, count in zip(tokens, expected_counts, strict=True) if count}
    assert np.all(np.abs([counts[token] for token in tokens] - expected_counts) <= 4 * np.sqrt(expected_counts) + 1)


@pytest.mark.parametrize("vocab_size", [300, 3000])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (4, 1), (0, 0.7)])
def test_sample_next_tokens_fits_distribution_and_agrees_between_numpy_and_tensorflow(vocab_size, top_k, top_p):
    sample_count = 3000
    probabilities = np.zeros(vocab_size, np.float32)
    token_ids = [0, 5, 127, 128, 200, vocab_size - 1]
    probabilities[token_ids] = [0.3, 0.25, 0.2, 0.12, 0.08, 0.05]
    logits = np.tile(array_ops.log(probabilities), (sample_count, 1))
    uniforms = 1 - np.random.default_rng(0).random((20, 2, sample_count, 1), np.float32)

    def sample_ids(xp, convert):
        parameters = decoding.resolve_sampling_parameters(xp, *map(convert, np.float32([1, top_k, top_p])))
        return decoding.sample_next_tokens(xp, convert(logits), parameters, convert(uniforms).__getitem__)

    ids = sample_ids(array_ops, np.asarray)
    assert np.mean(sample_ids(graph_array_ops, tf.constant).numpy() == ids) > 0.999
    probabilities[token_ids[top_k or (3 if top_p < 1 else 6) :]] = 0
    expected_counts = sample_count * probabilities / probabilities.sum()
    assert np.all(np.abs(np.bincount(ids, minlength=vocab_size) - expected_counts) <= 4 * np.sqrt(expected_counts))


def test_exhaustive_beam_search_matches_brute_force(tmp_path):
    corpus_path = write_text(tmp_path / "abc.txt", "a b c\nb b a\nc\n" * 20)
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", init_scale=1))
    model = tf_ptb.load(tmp_path / "run")
    expected_log_probs = {
        tokens: compute_reference_token_log_probs(model, ["<eos>", "b", *tokens])[1:].sum()
        for tokens in itertools.product(["a", "b", "c", "<eos>"], repeat=4)
    }
    beams = model.continuations("b", max_tokens=4, beam_size=300, num_samples=300)
    assert {tuple(beam.tokens): beam.log_prob for beam in beams} == pytest.approx(expected_log_probs, rel=1e-4)
    assert tuple(beams[0].tokens) == max(expected_log_probs, key=expected_log_probs.get)


def test_long_beam_search_returns_finite_log_prob_of_its_tokens(model):
    (beam,) = model.continuations(max_tokens=200, beam_size=5)
    assert len(beam.tokens) == 200
    expected = compute_reference_token_log_probs(model, ["<eos>", *beam.tokens]).sum()
    assert beam.log_prob == pytest.approx(expected, rel=1e-4)


def test_zero_temperature_is_greedy_and_negative_temperature_is_rejected(model):
    greedy_tokens = []
    for _ in range(12):
        greedy_tokens.append(model.predict(" ".join(["My", *greedy_tokens]), 1)[0].token)
    for options in ({"temperature": 0}, {"temperature": 1e-6}, {"top_k": 1}, {"top_p": 1e-40}, {"beam_size": 1}):
        assert model.continuations("My", max_tokens=12, **options)[0].tokens == greedy_tokens
    with pytest.raises(UsageError, match="--temperature"):
        model.generate(temperature=-1)


def test_seeded_sampling_is_reproducible_and_log_prob_ignores_temperature(model):
    seeded_text = model.generate(seed=3)
    assert model.generate(seed=3) == seeded_text
    assert model.generate(seed=4) != seeded_text
    assert model.generate() != model.generate()
    for sample in model.continuations(seed=3, num_samples=2, temperature=2):
        expected = compute_reference_token_log_probs(model, ["<eos>", *sample.tokens]).sum()
        assert sample.log_prob == pytest.approx(expected, rel=1e-4)


def test_generate_returns_detokenized_text_for_empty_or_out_of_vocabulary_prompt(model):
    for prompt in ("", "quux zorp quux"):
        text = model.generate(prompt, max_tokens=300, seed=0)
        assert "\n" in text
        assert "," in text
        assert re.search("[李明北京]{2}", text)
        assert not re.search("<eos>| [,.\n]|[李明北京] [李明北京]", text)
    assert model.unknown_words("quux the zorp quux") == ["quux", "zorp"]


def test_generate_emits_unk_only_with_allow_unk(model):
    options = {"max_tokens": 1000, "temperature": 1000, "seed": 0}
    assert "<unk>" not in model.generate(**options)
    assert "<unk>" in model.generate(allow_unk=True, **options)


def test_generate_rejects_requests_over_size_limits(model):
    with pytest.raises(UsageError, match="--prompt"):
        model.generate("a " * 60_000)
    with pytest.raises(UsageError, match="max_tokens × the number"):
        model.generate(max_tokens=1300, beam_size=4096)


def test_continuations_samples_in_batches_without_duplicates(run, monkeypatch):
    model = tf_ptb.load(run)
    batch_sizes = []
    original_sample = decoding.sample_next_tokens

    def record_batch_size(xp, logits, *arguments):
        batch_sizes.append(len(logits))
        return original_sample(xp, logits, *arguments)

    monkeypatch.setattr(decoding, "sample_next_tokens", record_batch_size)
    monkeypatch.setattr(decoding, "_LOGITS_PER_GROUP", 3 * len(model.vocabulary))
    assert len({sample.text for sample in model.continuations(num_samples=8, top_p=0.9, seed=0)}) == 8
    assert batch_sizes[:: Decoding().max_tokens] == [3, 3, 2]


def test_continuations_truncates_text_before_stop_sequence(any_model):
    options = {"seed": 2, "num_samples": 3, "max_tokens": 900}
    for stop in ("\n", "sells", "3.5 apples!\nZoë"):
        expected_texts = [sample.text.partition(stop)[0] for sample in any_model.continuations(**options)]
        assert [sample.text for sample in any_model.continuations(stop=stop, **options)] == expected_texts
    for sample in any_model.continuations(stop="\n", **options):
        expected_log_prob = compute_reference_token_log_probs(any_model, ["<eos>", *sample.tokens]).sum()
        assert sample.tokens[-1] == "<eos>"
        assert sample.log_prob == pytest.approx(expected_log_prob, rel=1e-4)


@pytest.mark.parametrize(
    ("prompt", "expected_prefix"), [("Zoë sel", "ls "), ("Zoë sells the ", "bread"), ("Zoë sells the", " bread")]
)
def test_token_healing_continues_prompt_ending_in_space_or_partial_word(
    subword_run, subword_model, prompt, expected_prefix
):
    assert "▁bread" in subword_model.vocabulary.tokens
    saved_model = tf.saved_model.load(str(subword_run / "saved_model"))
    texts = [
        subword_model.generate(prompt, max_tokens=3, temperature=0),
        subword_model.generate(prompt, max_tokens=3, beam_size=2),
        *generate_from_saved_model(saved_model, [prompt], max_tokens=3, temperature=0.0),
    ]
    for text in texts:
        assert text.startswith(expected_prefix)
