"""Tests the API for token ids, exact separators, and decoding from a State."""

import itertools

import numpy as np
import pytest

import tf_ptb
from tests.support import compute_reference_log_probs, generate_corpus_text, make_tiny_config, train_without_export
from tf_ptb import UsageError

TEXT = "The café owner sells 3.5 apples, slowly.\n李明 paints 北京!"


def test_next_log_probs_and_extend_ids_match_numpy_token_by_token(any_model):
    ids = any_model.encode(TEXT)
    assert any_model.decode(ids) == any_model.detokenize(any_model.tokenize(TEXT))
    expected = compute_reference_log_probs(any_model.network.get_parameters(), [any_model.vocabulary.eos_id, *ids])
    expected_totals = np.cumsum([0, *expected[np.arange(len(ids)), ids]])
    states = any_model.extend_ids(any_model.start(), [ids[:length] for length in range(len(ids) + 1)])
    np.testing.assert_allclose(any_model.get_next_log_probs(states), expected, atol=1e-4)
    np.testing.assert_allclose([state.log_prob for state in states], expected_totals, atol=1e-4)
    next_states = any_model.extend_ids(states[:-1], np.array(ids)[:, None])
    np.testing.assert_allclose([state.log_prob for state in next_states], expected_totals[1:], atol=1e-4)


def test_empty_separator_obeys_chain_rule_at_every_token_boundary(subword_model):
    (whole,) = subword_model.score([TEXT])
    ids = subword_model.encode(TEXT)
    for length in range(len(ids)):
        head = subword_model.decode(ids[:length])
        for (state,) in (
            subword_model.extend(subword_model.start(), [head]),
            subword_model.extend_ids(subword_model.start(), [ids[:length]]),
        ):
            (tail,) = subword_model.score([TEXT[len(head) :]], state, separator="")
            assert state.log_prob + tail.log_prob == pytest.approx(whole.log_prob, abs=1e-4), head


def test_custom_separator_is_scored_between_context_and_line(subword_model):
    (with_separator,) = subword_model.score(["slowly"], "The baker", separator=", ")
    assert with_separator.log_prob == pytest.approx(subword_model.score([", slowly"], "The baker")[0].log_prob)
    assert subword_model.score(["A"], separator=", ") == subword_model.score(["A"])


@pytest.mark.parametrize("prompt", ["The baker sells\n", "A sailor "])
def test_predict_and_generate_continue_a_state_as_they_continue_its_text(any_model, prompt):
    state = any_model.start(prompt)
    assert dict(any_model.predict(state)) == pytest.approx(dict(any_model.predict(prompt)), abs=1e-5)
    assert any_model.generate(state, max_tokens=9, seed=1) == any_model.generate(prompt, max_tokens=9, seed=1)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_embeddings_and_hidden_states_match_the_keras_layers(cell, corpus_path, tmp_path):
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", cell=cell, max_steps=2))
    model = tf_ptb.load(tmp_path / "run")
    embeddings = model.network.get_parameters()[0]
    np.testing.assert_array_equal(model.get_embeddings(), embeddings)
    outputs = embeddings[[model.vocabulary.eos_id, *model.encode(TEXT)]][None]
    for layer in model.network.recurrent_layers:
        initial_state = [np.zeros((1, size), np.float32) for size in layer.state_size]
        outputs = layer.inner_loop(outputs, initial_state, None)[1]
    np.testing.assert_allclose(model.get_hidden_states(TEXT), outputs[0, 1:], atol=1e-5)
    assert model.get_hidden_states("").shape == (0, 12)
    quantized = tf_ptb.load(model.export(tmp_path / "onnx", "onnx", quantize=True))
    np.testing.assert_allclose(quantized.get_embeddings(), embeddings, atol=np.abs(embeddings).max() / 127)


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.5], "12", 3])
def test_invalid_ids_are_rejected(model, ids):
    with pytest.raises(UsageError, match="must be an integer from 0|list of token ids"):
        model.extend_ids(model.start(), [ids])


def test_repetition_penalty_multiplies_log_probs_of_generated_tokens(model):
    state = model.start()
    ids = []
    for _ in range(25):
        log_probs = model.get_next_log_probs(state)[0]
        log_probs[list(set(ids) - {model.vocabulary.eos_id})] *= 3
        log_probs[model.vocabulary.unk_id] = -np.inf
        ids.append(int(log_probs.argmax()))
        (state,) = model.extend_ids(state, [ids[-1:]])
    for options in ({"temperature": 0}, {"beam_size": 1}):
        (continuation,) = model.continuations(max_tokens=25, repetition_penalty=3, **options)
        assert continuation.tokens == model.vocabulary.ids_to_tokens(ids)
        assert continuation.log_prob == pytest.approx(state.log_prob, abs=1e-3)
        assert continuation.tokens != model.continuations(max_tokens=25, **options)[0].tokens


def test_beam_search_with_stop_sequence_matches_brute_force(model):
    prompt = generate_corpus_text(1).rsplit(" ", 1)[0]
    eos_id = model.vocabulary.eos_id
    word_ids = set(range(len(model.vocabulary))) - {model.vocabulary.unk_id, eos_id}
    candidates = [[*words, eos_id] for length in range(3) for words in itertools.product(word_ids, repeat=length)]
    candidates += itertools.product(word_ids, repeat=3)
    log_probs = np.array([state.log_prob for state in model.extend_ids(model.start(prompt), candidates)])
    best_indices = np.argsort(-log_probs)[:4]
    beams = model.continuations(prompt, max_tokens=3, beam_size=2000, num_samples=4, stop="\n")
    assert [beam.tokens for beam in beams] == [model.vocabulary.ids_to_tokens(candidates[i]) for i in best_indices]
    assert [beam.log_prob for beam in beams] == pytest.approx(log_probs[best_indices], abs=1e-4)
    assert len({len(beam.tokens) for beam in beams}) > 1
    assert not any("\n" in beam.text for beam in beams)
