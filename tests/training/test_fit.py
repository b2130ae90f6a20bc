"""End-to-end tests of `tf_ptb.fit`."""

import gc
import itertools
import json
import math
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ptb
from tests.support import (
    ALL_FEATURES_CONFIG,
    RAW_SENTENCES,
    generate_corpus_text,
    generate_from_saved_model,
    make_tiny_config,
    read_last_checkpoint,
    read_metrics,
    train_without_export,
    write_text,
)
from tf_ptb import Diverged, UsageError
from tf_ptb.model import memory
from tf_ptb.model.svd_embedding import compute_svd_embedding
from tf_ptb.text.corpus import load_corpus
from tf_ptb.training import loop, precision
from tf_ptb.training.evaluation.split_evaluator import SplitEvaluator
from tf_ptb.training.optimizers import Optimizer
from tf_ptb.utils import memory_limit


def test_fit_follows_staircase_schedule_and_reports_best_epoch(run, model):
    epochs = read_metrics(run)
    results = json.loads((run / "results.json").read_text())
    assert [epoch["learning_rate"] for epoch in epochs] == [1, 1, 0.5, 0.25]
    assert [epoch["step"] / epochs[0]["step"] for epoch in epochs] == [1, 2, 3, 4]
    best_epoch = min(epochs, key=lambda epoch: epoch["valid_perplexity"])
    assert results["valid_perplexity"] == best_epoch["valid_perplexity"]
    assert results["valid_perplexity"] < len(model.vocabulary) / 8
    assert results["test_perplexity"] == pytest.approx(best_epoch["test_perplexity"])


def test_fit_keeps_best_weights_when_validation_perplexity_rises(tmp_path):
    for split, text in {"train": "a b c d\n" * 40, "valid": "d c b a\n" * 5, "test": "d c b a\n" * 5}.items():
        write_text(tmp_path / f"{split}.txt", text)
    results = train_without_export(make_tiny_config(tmp_path, tmp_path / "run", total_epoch=4, max_epoch=4))
    perplexities = [epoch["valid_perplexity"] for epoch in read_metrics(tmp_path / "run")]
    assert results.valid_perplexity == min(perplexities)
    assert results.valid_perplexity < 0.9 * perplexities[-1]
    assert tf_ptb.load(tmp_path / "run").perplexity() == pytest.approx(min(perplexities), rel=1e-5)


@pytest.mark.parametrize(
    ("type_count", "token_count", "expected_vocab_size", "expected_step_count"),
    [(10_001, 12_000, 10_000, 5), (40, 85, 42, 3)],
    ids=["capped_vocabulary", "three_batch_corpus"],
)
def test_fit_sizes_vocabulary_to_corpus_up_to_limit(
    tmp_path, type_count, token_count, expected_vocab_size, expected_step_count
):
    corpus_path = write_text(tmp_path / "corpus.txt", " ".join(f"w{i % type_count}" for i in range(token_count)))
    results = train_without_export(make_tiny_config(corpus_path, tmp_path / "run", max_steps=5, split="tail"))
    assert len((tmp_path / "run/vocab.txt").read_text().splitlines()) == expected_vocab_size
    assert [epoch["step"] for epoch in read_metrics(tmp_path / "run")] == [expected_step_count]
    assert math.isfinite(results.test_perplexity)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_each_cell_trains_resumes_and_generates_chinese(tmp_path, cell):
    corpus_path = write_text(tmp_path / "corpus.txt", "我爱北京天安门\n" * 600)
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", cell=cell))
    tf_ptb.fit(tf_ptb.Config(save_path=tmp_path / "run", total_epoch=2), quiet=True)
    assert tf_ptb.load(tmp_path / "run").generate("我爱", max_tokens=8, temperature=0) == "北京天安门\n我爱"
    saved_model = tf.saved_model.load(str(tmp_path / "run/saved_model"))
    assert generate_from_saved_model(saved_model, ["我爱"], max_tokens=5, temperature=0.0) == ["北京天安门"]


def test_all_features_model_converges_and_matches_across_api_keras_and_saved_model(corpus_path, tmp_path):
    run = tmp_path / "run"
    results = tf_ptb.fit(make_tiny_config(corpus_path, run, **ALL_FEATURES_CONFIG, total_epoch=3), quiet=True)
    model = tf_ptb.load(run)
    assert model.perplexity() == pytest.approx(results.test_perplexity)
    assert results.valid_perplexity < len(model.vocabulary) / 8

    repetitive_text = "boats paints Zoë baker\n" * 30
    assert model.evaluate(repetitive_text, adapt=True).perplexity < model.perplexity(repetitive_text) / 2
    assert sum(probability for _, probability in model.predict("The", top_k=1000)) == pytest.approx(1, abs=1e-5)

    tokens = model.tokenize(f"\n{RAW_SENTENCES[0]}\n")
    ids = np.array(model.vocabulary.tokens_to_ids(tokens)[0])
    keras_model = keras.saving.load_model(run / "model.keras")
    keras_log_probs = tf.nn.log_softmax(keras_model(ids[None, :-1])).numpy()[0]
    score = model.score(RAW_SENTENCES)[0]
    expected_log_prob = keras_log_probs[np.arange(len(ids) - 1), ids[1:]].sum() + score.spelling_log_prob
    assert score.log_prob == pytest.approx(expected_log_prob, rel=1e-5)

    saved_model = tf.saved_model.load(str(run / "saved_model"))
    outputs = saved_model.signatures["serving_default"](text=tf.constant(RAW_SENTENCES))
    assert outputs["log_prob"].numpy()[0] == pytest.approx(expected_log_prob, rel=1e-5)
    greedy_options = {"max_tokens": 9, "temperature": 0.0}
    assert generate_from_saved_model(saved_model, ["A"], **greedy_options) == [model.generate("A", **greedy_options)]

    fine_tuning_config = tf_ptb.Config(
        data_path=corpus_path, save_path=tmp_path / "fine_tuned", init_from=run, max_steps=1
    )
    fine_tuning_results = train_without_export(fine_tuning_config.replace(learning_rate=1e-6))
    assert fine_tuning_results.test_perplexity == pytest.approx(results.test_perplexity, rel=1e-3)


@pytest.mark.parametrize(("averaged_loss", "last_loss"), [(1.0, 2.0), (2.0, 1.0)])
def test_run_keeps_whichever_of_averaged_and_last_weights_validates_better(
    corpus_path, tmp_path, monkeypatch, averaged_loss, last_loss
):
    def compute_valid_loss(evaluator):
        weights = evaluator._model.get_parameters()
        loss = averaged_loss if np.array_equal(weights[0], optimizers[0].averages[0]) else last_loss
        return loss - 1e-4 * next(call_counter)  # A later epoch is slightly better.

    def create_optimizer(*arguments):
        optimizers.append(Optimizer(*arguments))
        return optimizers[0]

    optimizers = []
    call_counter = itertools.count()
    monkeypatch.setattr(loop, "Optimizer", create_optimizer)
    monkeypatch.setattr(SplitEvaluator, "compute_valid_loss", compute_valid_loss)
    monkeypatch.setattr(SplitEvaluator, "estimate_valid_loss", compute_valid_loss)
    train_without_export(make_tiny_config(corpus_path, tmp_path, average_weights=True, total_epoch=2))
    first_epoch, second_epoch = (metrics["valid_perplexity"] for metrics in read_metrics(tmp_path))
    assert math.log(first_epoch / second_epoch) == pytest.approx(max(averaged_loss - last_loss, 0), abs=0.01)
    checkpoint = read_last_checkpoint(tmp_path)
    # With SGD, the averages are the optimizer's only slots.
    averages, last_weights = (
        [array for name, array in checkpoint.items() if name.startswith(prefix)] for prefix in ("optimizer", "weights")
    )
    assert not np.array_equal(averages[0], last_weights[0])
    expected_weights = averages if averaged_loss < last_loss else last_weights
    np.testing.assert_equal(tf_ptb.load(tmp_path).network.get_parameters(), expected_weights)


def test_svd_embedding_is_the_initial_embedding_up_to_noise(corpus_path, tmp_path):
    config = make_tiny_config(corpus_path, tmp_path, svd_embedding=True, max_steps=1, learning_rate=1e-9)
    train_without_export(config)
    corpus = load_corpus(config)
    expected = compute_svd_embedding(corpus.ids["train"], corpus.counts["train"], config.hidden_size, config.seed)
    noise = tf_ptb.load(tmp_path).get_embeddings() - expected
    assert np.abs(noise).max() == pytest.approx(0.3 * config.init_scale, rel=0.05)


def test_trained_model_predicts_line_from_zero_initial_state(tmp_path):
    corpus_path = write_text(tmp_path / "corpus.txt", "我爱北京天安门\n今天是晴天\n明天下雨\n" * 1500)
    hyperparameters = {"hidden_size": 64, "learning_rate": 0.3, "seed": 1, "total_epoch": 10, "max_epoch": 7}
    train_without_export(tf_ptb.Config(data_path=corpus_path, save_path=tmp_path / "run", **hyperparameters))
    model = tf_ptb.load(tmp_path / "run")
    assert model.score("我爱北京天安门")[0].perplexity < 1.5
    assert model.generate("我爱", temperature=0, stop="\n") == "北京天安门"


def test_word_model_learns_unk_probability_and_small_vocabulary_does_not_improve_metrics(tmp_path):
    lines = []
    for line_index, line in enumerate(generate_corpus_text().splitlines()):
        random_word = "".join(np.random.default_rng(line_index).choice(list("abcdef"), 5))
        lines.append(f"{line} {random_word}")
    corpus_path = write_text(tmp_path / "corpus.txt", "\n".join(lines))
    config = make_tiny_config(corpus_path, None, total_epoch=3)
    full_vocab_results = train_without_export(config.replace(save_path=tmp_path / "full", vocab_size=9999))
    small_vocab_results = train_without_export(config.replace(save_path=tmp_path / "small", vocab_size=8))
    assert full_vocab_results.test_perplexity < small_vocab_results.test_perplexity
    assert full_vocab_results.test_bits_per_byte < small_vocab_results.test_bits_per_byte
    model = tf_ptb.load(full_vocab_results.save_path)
    assert dict(model.predict("Zoë sells the bread.", 9999))["<unk>"] > 0.2
    assert model.evaluate().bits_per_byte == pytest.approx(full_vocab_results.test_bits_per_byte)


def test_resumed_run_keeps_best_weights_from_before_resume(corpus_path, tmp_path):
    initial_results = train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=40))
    resumed_results = train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=41, learning_rate=8))
    assert read_metrics(tmp_path)[0]["valid_perplexity"] > initial_results.valid_perplexity
    assert resumed_results.valid_perplexity == initial_results.valid_perplexity
    assert resumed_results.test_perplexity == initial_results.test_perplexity


def test_eager_mode_matches_graph_mode_and_exposes_tensor_values(corpus_path, tmp_path, monkeypatch):
    config = make_tiny_config(corpus_path, tmp_path / "graph", max_steps=3, precision="float32")
    graph_results = train_without_export(config)
    gradient_norms = []
    original_compute_clip_scale = loop.compute_clip_scale

    def clip_and_record_norm(*arguments):
        scale, norm = original_compute_clip_scale(*arguments)
        gradient_norms.append(float(norm))
        return scale, norm

    monkeypatch.setattr(loop, "compute_clip_scale", clip_and_record_norm)
    tf.config.run_functions_eagerly(True)
    try:
        eager_results = tf_ptb.fit(config.replace(save_path=tmp_path / "eager"), quiet=True)
        model = tf_ptb.load(eager_results.save_path)
        assert model.score(RAW_SENTENCES)
        assert model.generate(max_tokens=3)
        assert model.predict()
    finally:
        tf.config.run_functions_eagerly(False)
    assert len(gradient_norms) == 3
    assert eager_results.test_perplexity == pytest.approx(graph_results.test_perplexity, rel=1e-5)


def test_fit_and_score_ignore_keras_global_dtypes(corpus_path, tmp_path):
    config = make_tiny_config(corpus_path, tmp_path / "default", **ALL_FEATURES_CONFIG, max_steps=3)
    expected_results = train_without_export(config)
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        actual_results = tf_ptb.fit(config.replace(save_path=tmp_path / "mixed"), quiet=True)
        actual_scores = tf_ptb.load(actual_results.save_path).score(RAW_SENTENCES)
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")
    assert actual_results.test_perplexity == expected_results.test_perplexity
    assert actual_scores == tf_ptb.load(expected_results.save_path).score(RAW_SENTENCES)


def test_fit_does_not_leak_graphs_or_variables(corpus_path, tmp_path):
    def count_live_objects_after_training(run_name):
        train_without_export(make_tiny_config(corpus_path, tmp_path / run_name, max_steps=1), sample=True)
        gc.collect()
        return sum(isinstance(live_object, tf.Graph | tf.Variable) for live_object in gc.get_objects())

    assert count_live_objects_after_training("first") >= count_live_objects_after_training("second")


def test_out_of_memory_error_in_training_step_names_flags_to_lower(corpus_path, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.TrainingLoop, "run_steps", lambda *_, **__: tf.fill([2**25, 2**25], 1.0))
    with pytest.raises(UsageError, match="Out of memory.*--batch_size"):
        train_without_export(make_tiny_config(corpus_path, tmp_path))


@pytest.mark.parametrize(
    ("cgroup_entry", "limit_file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/unmounted", "memory/memory.limit_in_bytes")],
    ids=["cgroup_v2", "cgroup_v1"],
)
def test_memory_check_applies_cgroup_limit(tmp_path, monkeypatch, cgroup_entry, limit_file):
    monkeypatch.setattr(
        memory_limit, "_PROC_CGROUP_FILE", write_text(tmp_path / "cgroup", f"9:cpu:/\n{cgroup_entry}\n")
    )
    monkeypatch.setattr(memory_limit, "_CGROUP_ROOT", tmp_path)
    memory.require_memory_to_train(tf_ptb.Config(model="large"), vocab_size=10_000)
    (tmp_path / limit_file).parent.mkdir()
    write_text(tmp_path / limit_file, "1000000000\n")
    with pytest.raises(UsageError, match="the limit is 1.0 GB. Lower --hidden_size"):
        memory.require_memory_to_train(tf_ptb.Config(model="large"), vocab_size=10_000)


def test_header_reports_gpu_name_and_precision(corpus_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: ["GPU:0"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {"device_name": "Card 9"})
    train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=1), quiet=False)
    assert "device        GPU (Card 9)\nprecision     float32" in capsys.readouterr().err
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize("learning_rate", [1e4, 1e38])
def test_divergence_stops_training_and_preserves_last_checkpoint(corpus_path, tmp_path, learning_rate):
    train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=5))
    (checkpoint_path,) = (tmp_path / "checkpoints").iterdir()
    checkpoint_bytes = checkpoint_path.read_bytes()
    with pytest.raises(Diverged, match="at step 7 .*step 5 is kept .*--learning_rate"):
        tf_ptb.fit(make_tiny_config(corpus_path, tmp_path, learning_rate=learning_rate, max_steps=99), quiet=True)
    assert [path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()] == [checkpoint_bytes]


def test_fit_rejects_oversized_model_before_allocating_it(corpus_path, tmp_path):
    with pytest.raises(UsageError, match="GB of memory.*--hidden_size"):
        tf_ptb.fit(make_tiny_config(corpus_path, tmp_path / "run", hidden_size=16_384, num_layers=32))
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match="--batch_size × --num_steps"):
        memory.require_memory_to_train(tf_ptb.Config(batch_size=500, num_steps=500), vocab_size=10_000)


@pytest.mark.parametrize(
    ("cpu_flags", "environment", "expected_dtype"),
    [
        ("avx2 avx512f avx512_bf16", {}, tf.bfloat16),
        ("avx2 avx512f", {}, tf.float32),
        ("avx512_bf16", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, tf.float32),
        ("avx512_bf16", {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}, tf.float32),
        ("avx512_bf16", {"TF_ENABLE_ONEDNN_OPTS": "0"}, tf.float32),
    ],
    ids=str,
)
def test_auto_precision_selects_bfloat16_only_with_enabled_native_instructions(
    tmp_path, monkeypatch, cpu_flags, environment, expected_dtype
):
    monkeypatch.setattr(precision, "_CPU_INFO", write_text(tmp_path / "cpuinfo", f"flags : {cpu_flags}\n"))
    monkeypatch.setattr(precision.os, "environ", environment)
    assert precision.resolve_precision("auto") == expected_dtype


def test_resolve_precision_rejects_bfloat16_when_onednn_is_limited_to_avx2(monkeypatch):
    monkeypatch.setattr(precision.os, "environ", {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    with pytest.raises(UsageError, match="--precision"):
        precision.resolve_precision("bfloat16")
