"""Tests text that differs from the training text: typographic variants, unseen characters and invalid types."""

import json
import math
import warnings

import pytest
import tensorflow as tf

import tf_ptb
from tests.support import run_command_in_process, write_text
from tf_ptb import InputWarning, UsageError
from tf_ptb.text.typography import build_folding
from tf_ptb.text.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("known", "text", "expected"),
    [
        ("' \" - . --", "“I’ll go—now…” 1–2", '"I\'ll go--now..." 1-2'),
        ("‘ ’ “ ” — … - .", "\"I'll go--'now'...\"", "“I’ll go—‘now’…”"),
        ("' ’ - — . ...", "I'll I’ll — ...", "I'll I’ll — ..."),
        ("a", "I’ll — “go”", "I’ll — “go”"),
    ],
    ids=["to_ascii", "from_ascii", "both_known", "neither_known"],
)
def test_folding_replaces_only_unseen_variants_by_seen_ones(known, text, expected):
    vocabulary = Vocabulary(["<eos>", "<unk>", *known.split()])
    assert build_folding("subword", vocabulary).apply_steps(text) == expected


def test_curly_apostrophe_scores_as_straight_one_in_api_export_and_saved_model(subword_run, subword_model, tmp_path):
    lines = ["Zoë doesn't want 北京.", "Zoë doesn’t want 北京."]
    expected = subword_model.score(lines)[0]
    for model in (subword_model, tf_ptb.load(subword_model.export(tmp_path, "onnx"))):
        assert model.score(lines)[1].log_prob == pytest.approx(expected.log_prob, abs=1e-4)
        assert model.evaluate(lines[1]) == model.evaluate(lines[0])
    outputs = tf.saved_model.load(subword_run / "saved_model").signatures["serving_default"](text=tf.constant(lines))
    assert outputs["log_prob"].numpy() == pytest.approx(expected.log_prob, abs=1e-3)
    assert outputs["bits_per_byte"].numpy() == pytest.approx(expected.bits_per_byte, abs=1e-3)
    assert subword_model.detokenize(subword_model.tokenize(lines[1])) == lines[1]


def test_suggestions_preserve_prompt_surface_form(subword_model):
    straight = subword_model.suggest("Zoë doesn'")
    assert straight
    assert subword_model.suggest("Zoë doesn’") == [(word.replace("'", "’", 1), p) for word, p in straight]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["он врач"], "not trained on these characters.*о н в р а ч"),
        (["THE TAM MAT AT"], "in capitals"),
        (["a12-0001 The baker", "a12-0002 A sailor"], "--utterance_ids"),
    ],
)
@pytest.mark.parametrize("method", ["score", "evaluate"])
def test_mismatch_is_reported_once(subword_run, method, lines, message):
    call = getattr(tf_ptb.load(subword_run), method)
    with warnings.catch_warnings(action="error"):
        call(["The baker sells 12 boats."])
    with pytest.warns(InputWarning, match=message):
        call(lines)
    with warnings.catch_warnings(action="error"):
        call(lines)


def test_score_command_prints_warning_and_passes_utterance_ids_through(subword_run, subword_model, tmp_path):
    path = write_text(tmp_path / "text", "a12-0001 The baker\na12-0002 A sailor\n")
    assert "warning: The lines seem to start with" in run_command_in_process("score", subword_run, path).stderr
    result = run_command_in_process("score", subword_run, path, "--utterance_ids")
    record = json.loads(result.stdout.splitlines()[0])
    assert (record["id"], result.stderr) == ("a12-0001", "")
    assert record["log_prob"] == pytest.approx(subword_model.score("The baker")[0].log_prob, abs=1e-4)


@pytest.mark.parametrize(("padded", "plain"), [("!" * 36, "!"), ("😀" * 6, "!"), ("7" * 22, "77")])
def test_bytes_that_the_tokenizer_drops_do_not_lower_bits_per_byte(ptb_run, padded, plain):
    model = tf_ptb.load(ptb_run)
    padded_score, plain_score = model.score([padded, plain])
    assert padded_score.bits_per_byte >= plain_score.bits_per_byte > 1
    assert model.evaluate([padded] * 3).bits_per_byte >= model.evaluate([plain] * 3).bits_per_byte


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("score", ["a", None], "index 1 must be a string, not NoneType"),
        ("score", ["a", math.nan], "index 1 must be a string, not float"),
        ("generate", ["a"], "prompt must be a string, not list"),
        ("score_blocks", ["ab"], "index 0 must be a list of strings, not str"),
    ],
)
def test_wrong_type_raises_usage_error_with_index_and_type(model, method, argument, message):
    with pytest.raises(UsageError, match=message):
        list(getattr(model, method)(argument))


def test_evaluate_reads_a_path_and_warns_about_a_string_that_names_a_file(model, corpus_path):
    assert model.evaluate(corpus_path) == model.evaluate(corpus_path.read_text(encoding="utf-8"))
    with pytest.warns(InputWarning, match="pass a Path"):
        assert model.evaluate(str(corpus_path)).tokens < 100
