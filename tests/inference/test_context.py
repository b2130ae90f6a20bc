"""Contexts, states and per-word surprisal, on a word-level model and a subword model."""

import json
import math

import numpy as np
import pytest
import tensorflow as tf

import tf_ptb
from tests.support import RAW_SENTENCES, compute_reference_token_log_probs, run_command_in_process, write_text
from tf_ptb.inference.surprisal import WordScorer

# Each case is a context, the separator that scoring should insert, and a text.
CONTEXT_CASES = [
    ("The baker", " ", "sells 12 boats."),
    ("Zoë sells", " ", "kumquats"),
    ("李", "", "明 counts"),
    ("A\n", "", "b"),
]


def get_log_probs(scores):
    return np.array([score.log_prob for score in scores])


def test_context_scores_obey_chain_rule_in_api_saved_model_and_command(any_run, any_model, tmp_path):
    contexts, _, texts = zip(*CONTEXT_CASES, strict=True)
    joint_log_probs = get_log_probs(any_model.score(["".join(case) for case in CONTEXT_CASES]))
    conditional_log_probs = get_log_probs(any_model.score(texts, contexts))
    context_log_probs = get_log_probs(any_model.extend(any_model.start(), contexts))
    np.testing.assert_allclose(context_log_probs + conditional_log_probs, joint_log_probs, atol=1e-4)
    scores_without_eos = any_model.score(contexts[:3], eos=False)
    np.testing.assert_allclose(get_log_probs(scores_without_eos), context_log_probs[:3], atol=1e-4)
    assert any_model.score([texts[0]], "The baker ")[0].log_prob == pytest.approx(conditional_log_probs[0], abs=1e-4)

    signature = tf.saved_model.load(str(any_run / "saved_model")).signatures["score_with"]
    outputs = signature(text=tf.constant(texts), context=tf.constant(contexts), eos=tf.constant(True))
    np.testing.assert_allclose(outputs["log_prob"], conditional_log_probs, atol=1e-4)

    input_records = [
        {"id": index, "log_prob": -1, "context": context, "text": text}
        for index, (context, _, text) in enumerate(CONTEXT_CASES)
    ]
    input_path = write_text(tmp_path / "a.jsonl", "\n".join(map(json.dumps, input_records)))
    records = list(map(json.loads, run_command_in_process("score", any_run, input_path).stdout.splitlines()))
    np.testing.assert_allclose([record["log_prob"] for record in records], conditional_log_probs, atol=1e-4)
    assert [(record["id"], record["input_log_prob"]) for record in records] == [(index, -1) for index in range(4)]


def test_extend_forks_state_and_matches_score(any_model):
    initial_state = any_model.start("My aunt")
    sells_state, paints_state, unchanged_state = any_model.extend(initial_state, ["sells", "paints", ""])
    final_states = any_model.extend(
        [sells_state, paints_state, sells_state, unchanged_state], ["北京", "the bread", "", "counts"], eos=True
    )
    expected = any_model.score(["sells 北京", "paints the bread", "sells", "counts"], initial_state)
    np.testing.assert_allclose(get_log_probs(final_states), get_log_probs(expected), atol=1e-4)
    assert initial_state.log_prob == 0
    assert unchanged_state.log_prob == 0


def test_score_prefills_each_distinct_context_once_across_blocks(run, monkeypatch):
    model = tf_ptb.load(run)
    prefilled_texts = []
    original_prefill = model._scorer.prefill_contexts

    def record_prefill(texts, *arguments):
        prefilled_texts.extend(texts)
        return original_prefill(texts, *arguments)

    monkeypatch.setattr(model._scorer, "prefill_contexts", record_prefill)
    assert len(model.score(["a"] * 10_050, ["Zoë", "My"] * 5025)) == 10_050
    assert len(prefilled_texts) == 2


@pytest.mark.parametrize("run_fixture", ["run", "subword_run", "ptb_run"])
def test_per_word_scores_keep_surface_forms_and_sum_to_line_surprisal(run_fixture, request, monkeypatch):
    # test_word_boundaries.py covers the correction for word ends, which changes the sum.
    monkeypatch.setattr(WordScorer, "compute_word_end_log_probs", lambda _, sequences, states: [None] * len(sequences))
    model = tf_ptb.load(request.getfixturevalue(run_fixture))
    lines = [*RAW_SENTENCES, "  two\tspaces  here ", "'never again' she said ...", "<s> the bread </s>", "a\nb", ""]
    for context in ("", "Zoë"):
        for score in model.score(lines, context, per_word=True, per_token=True):
            assert all(score.text[word.start : word.end] == word.word for word in score.words)
            _, eos_log_prob = score.token_log_probs[-1]
            expected_bits = (eos_log_prob - score.log_prob) / math.log(2)
            assert sum(word.bits for word in score.words) == pytest.approx(expected_bits, abs=1e-3)
    (score,) = model.score(["Zoë sells 北京, kumquats"], per_word=True)
    assert [word.word for word in score.words] == ["Zoë", "sells", "北", "京", ",", "kumquats"]
    assert score.words[-1].unknown == (run_fixture != "subword_run")
    (single_word_score,) = model.score(["sells"], "Zoë", eos=False)
    assert score.words[1].bits == pytest.approx(-single_word_score.log_prob / math.log(2), abs=1e-4)


def test_score_ignores_sentence_markers(any_model):
    log_probs = get_log_probs(any_model.score(["the bread", "<s> the bread </s>", "the bread <eos>"]))
    np.testing.assert_allclose(log_probs, log_probs[0], atol=1e-5)


def test_bits_per_byte_counts_nfc_bytes_and_newlines(any_model):
    (score,) = any_model.score(["Zoe\u0308 sells kumquats  "])
    assert score.bits_per_byte == pytest.approx(-score.log_prob / math.log(2) / len("Zoë sells kumquats\n".encode()))

    text = "Xanthippe sells\nthe bread\n"
    tokens = any_model.tokenize(text)
    evaluation = any_model.evaluate(text)
    (score,) = any_model.score([text], per_token=True)
    _, first_log_prob = score.token_log_probs[0]
    remaining_log_prob = compute_reference_token_log_probs(any_model, tokens).sum()
    expected_bits = -(first_log_prob + remaining_log_prob) / math.log(2)
    assert evaluation.bits_per_byte == pytest.approx(expected_bits / len(text), rel=1e-5)
    assert evaluation.perplexity == pytest.approx(math.exp(-remaining_log_prob / (len(tokens) - 1)), rel=1e-5)
