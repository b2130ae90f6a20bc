"""Line scores and perplexity."""

import random

import numpy as np
import pytest

import tf_ptb
from tests.support import RAW_SENTENCES, compute_reference_token_log_probs, generate_corpus_text
from tf_ptb import UsageError
from tf_ptb.inference import prefix_tree
from tf_ptb.text.io import reading
from tf_ptb.training.evaluation.batched_loss import LossEvaluator


def compute_expected_log_prob(model, line):
    return compute_reference_token_log_probs(model, ["<eos>", *model.tokenize(line), "<eos>"]).sum()


def test_score_matches_numpy_for_lines_of_any_length(model):
    lines = [
        *RAW_SENTENCES,
        "bread",
        generate_corpus_text(90).replace("\n", " "),
        *generate_corpus_text(600).splitlines(),
    ]
    scores = model.score(lines)
    assert [score.log_prob - score.spelling_log_prob for score in scores] == pytest.approx(
        [compute_expected_log_prob(model, line) for line in lines], rel=1e-4
    )
    assert [score.tokens for score in scores] == [len(model.tokenize(line)) + 1 for line in lines]


@pytest.mark.parametrize("word_count", [0, 1, 63, 254, 255, 256, 511, 512, 600])
def test_single_line_matches_numpy_around_window_lengths(model, word_count):
    line = " ".join(random.Random(word_count).choices(["sells", "the", "bread", "Zoë"], k=word_count))
    assert model.score([line])[0].log_prob == pytest.approx(compute_expected_log_prob(model, line), rel=1e-4)
    expected = np.exp(compute_reference_token_log_probs(model, ["<eos>", *line.split(), "bread"])[-1])
    assert dict(model.predict(line, 1000))["bread"] == pytest.approx(expected, rel=1e-3)


def test_score_of_one_word_line_includes_word_and_eos(model):
    (score,) = model.score(["Zoë"], per_token=True)
    word_probability = dict(model.predict("", 1000))["Zoë"]
    eos_probability = dict(model.predict("Zoë", 1000))["<eos>"]
    expected_log_probs = {"Zoë": np.log(word_probability), "<eos>": np.log(eos_probability)}
    assert dict(score.token_log_probs) == pytest.approx(expected_log_probs, rel=1e-4)
    line_probability = word_probability * eos_probability
    assert score.log_prob == pytest.approx(np.log(line_probability), rel=1e-4)
    assert score.perplexity == pytest.approx(line_probability**-0.5, rel=1e-4)


def test_score_is_invariant_to_order_duplicates_and_batching(model):
    expected_log_probs = {line: model.score([line])[0].log_prob for line in generate_corpus_text(20).splitlines()}
    lines = random.Random(0).choices(list(expected_log_probs), k=10_050)
    scores = model.score(line + "\n" for line in lines)
    assert [score.log_prob for score in scores] == pytest.approx([expected_log_probs[line] for line in lines], rel=1e-5)
    assert [score.line for score in scores] == list(range(1, 10_051))


def test_score_returns_record_per_list_item_and_counts_unknown_words(model):
    scores = model.score("\nZoë sells kumquats\n \u00a0\nthe bread\n")
    assert [(score.line, score.unknown) for score in scores] == [(2, 1), (4, 0)]
    assert model.score([]) == []
    assert [score.tokens for score in model.score(["a man", "", "a dog"])] == [3, 1, 3]


@pytest.mark.parametrize(
    "options", [{}, {"context": "My aunt", "eos": False, "per_word": True, "per_token": True}], ids=["defaults", "all"]
)
def test_score_blocks_returns_same_records_as_score(any_model, options):
    blocks = [["Zoë sells kumquats", "", "the bread"], [], ["李明 counts"], ["The baker", "sells 12 boats."]]
    expected_scores = any_model.score([line for block in blocks for line in block], **options)
    scores = any_model.score_blocks(blocks, **options)
    for score, expected in zip(scores, expected_scores, strict=True):
        # The batch sizes differ, so floats are equal only up to rounding.
        for field in ("log_prob", "perplexity", "spelling_log_prob", "bits_per_byte"):
            assert getattr(score, field) == pytest.approx(getattr(expected, field), rel=1e-4), field
        for field in ("line", "text", "tokens", "unknown", "token_unknown"):
            assert getattr(score, field) == getattr(expected, field), field
        for field in ("token_log_probs", "words"):
            expected_items = getattr(expected, field)
            if expected_items is not None:
                expected_items = [pytest.approx(tuple(item), abs=1e-4) for item in expected_items]
            assert getattr(score, field) == expected_items, field


def test_score_blocks_continues_line_numbers_across_blocks(model):
    scores = model.score_blocks([["a", ""], [], ["b"], ["c", "d"]])
    assert [(score.line, score.text) for score in scores] == [(1, "a"), (2, ""), (3, "b"), (4, "c"), (5, "d")]


def test_score_blocks_yields_records_before_requesting_next_block(model):
    events = []

    def generate_blocks():
        for index, block in enumerate([["a", "b"], ["c"], ["d", "e"]]):
            events.append(f"block {index}")
            yield block

    scores = model.score_blocks(generate_blocks())
    assert events == []
    for score in scores:
        events.append(score.text)
    assert events == ["block 0", "a", "b", "block 1", "c", "block 2", "d", "e"]


def test_spelling_log_prob_applies_to_out_of_vocabulary_word_but_not_literal_unk(ptb_run):
    lines = ["the market fell", "the qqq fell", "the <unk> fell", "x" * 3000]
    known_score, oov_score, literal_unk_score, long_oov_score = tf_ptb.load(ptb_run).score(lines, per_token=True)
    assert oov_score.log_prob < known_score.log_prob
    assert oov_score.log_prob - oov_score.spelling_log_prob == pytest.approx(literal_unk_score.log_prob)
    assert known_score.spelling_log_prob == 0
    assert literal_unk_score.spelling_log_prob == 0
    assert oov_score.spelling_log_prob < 0
    assert oov_score.token_unknown == [False, True, False, False]
    assert sum(log_prob for _, log_prob in oov_score.token_log_probs) == pytest.approx(oov_score.log_prob)
    assert np.isfinite(long_oov_score.perplexity)


def test_raw_text_scores_same_as_ptb_normalized_text(ptb_run):
    lines = ["The firm's debt wasn't up 8%.", "the firm 's debt was n't up N N"]
    raw_score, normalized_score = tf_ptb.load(ptb_run).score(lines)
    assert raw_score.log_prob == pytest.approx(normalized_score.log_prob)
    assert raw_score.tokens == 10
    assert raw_score.unknown == 0


@pytest.mark.parametrize("tokens_per_chunk", [1, 7, 500])
def test_perplexity_is_exact_for_any_chunk_and_block_size(model, tokens_per_chunk, monkeypatch):
    text = generate_corpus_text(30, seed=5) + "kumquat\n"
    log_probs = compute_reference_token_log_probs(model, model.tokenize(text))
    monkeypatch.setattr(reading, "_BLOCK_LINES", 7)
    monkeypatch.setattr(prefix_tree, "_MAX_ROWS_PER_CALL", tokens_per_chunk)
    evaluation = model.evaluate(text)
    ids = np.array(model.vocabulary.tokens_to_ids(model._tokenizer.tokenize(text))[0], np.int32)
    training_loss = LossEvaluator(model.network, tokens_per_chunk).compute_batched_loss(ids, 1)
    assert training_loss == pytest.approx(-log_probs.mean(), rel=1e-5)
    log_probs[-2] += model.score("kumquat")[0].spelling_log_prob
    assert evaluation.tokens == len(log_probs)
    assert evaluation.unknown == 1
    assert evaluation.perplexity == pytest.approx(np.exp(-log_probs.mean()), rel=1e-5)


def test_batched_loss_includes_tokens_of_partial_last_row(model):
    tokens = model.tokenize(generate_corpus_text(30))[:102]
    # The 101 targets are split into three rows of 26 and one of 23.
    rows = [tokens[start : start + 27] for start in range(0, 101, 26)]
    log_probs = np.concatenate([compute_reference_token_log_probs(model, row) for row in rows])
    ids = np.array([model.vocabulary.tokens.index(token) for token in tokens], np.int32)
    assert len(log_probs) == 101
    assert LossEvaluator(model.network).compute_batched_loss(ids, 4) == pytest.approx(-log_probs.mean(), abs=1e-5)


def test_batched_loss_is_not_retraced_for_a_new_text_length(model, monkeypatch):
    evaluator = LossEvaluator(model.network)
    for token_count in (5, 20, 700):
        assert evaluator.compute_batched_loss(np.ones(token_count, np.int32), 1) > 0
        monkeypatch.setattr(
            type(model.network), "compute_features", lambda *_, **__: pytest.fail("compute_features was retraced.")
        )


def test_perplexity_rejects_empty_text(model):
    with pytest.raises(UsageError, match="is empty"):
        model.perplexity("\n\n")
