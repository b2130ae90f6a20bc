"""Tests the ONNX and LiteRT exports against the source model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ptb
from tests.support import RAW_SENTENCES, create_model, run_command_in_process, snapshot_directory, write_text
from tf_ptb import Config, UsageError
from tf_ptb.export.onnx import builder
from tf_ptb.export.onnx.inference_graph import build_inference_graph
from tf_ptb.export.onnx.keras_graph import get_producer
from tf_ptb.export.onnx.standalone_graph import build_standalone_graph
from tf_ptb.inference.session import Session, create_runtime
from tf_ptb.model.keras_file import build_export_model

litert_model = pytest.importorskip("tf_ptb.export.litert_model")

TIED_GRU_CONFIG = {"tie_weights": True, "adaptive_softmax": 4, "embedding_size": 7, "gate_outputs": True, "cell": "gru"}


@pytest.mark.parametrize(
    "overrides",
    [{}, {"cell": "cifg"}, TIED_GRU_CONFIG, {"cell": "rnn", "adaptive_softmax": 4}],
    ids=["lstm", "cifg", "gru", "rnn"],
)
def test_exported_graph_matches_model_outputs(overrides, tmp_path):
    vocab_size = 40
    model = create_model(Config(hidden_size=36, init_scale=0.3, **overrides), vocab_size)
    rng = np.random.default_rng(0)
    for layer in model.recurrent_layers:
        *_, bias = layer.weights
        bias.assign(rng.normal(size=bias.shape))
    ids = rng.integers(vocab_size, size=(3, 5), dtype=np.int32)
    state = rng.random((3, model.state_size), np.float32)
    export_model = build_export_model(model)
    runtime = create_runtime(build_standalone_graph(export_model, quantize=False))
    litert_model.write_model(model, tmp_path / "graph", quantize=False)
    graphs = [
        (lambda ids, state: runtime.run(None, {"ids": ids, "state": state}), 3, 5),
        (litert_model.load_model(tmp_path / "graph"), 1, 1),
    ]
    for run_graph, batch_size, sequence_length in graphs:
        inputs = (ids[:batch_size, :sequence_length], state[:batch_size])
        expected_logits, expected_state = model(*inputs)
        actual_log_probs, actual_state = run_graph(*inputs)
        np.testing.assert_allclose(actual_log_probs, tf.nn.log_softmax(expected_logits), atol=1e-4)
        np.testing.assert_allclose(actual_state, expected_state, atol=1e-4)

    expected_logits, expected_state = model(ids, state)
    expected = tf.nn.log_softmax(expected_logits).numpy().swapaxes(0, 1).reshape(-1, vocab_size)
    every_target = np.argwhere(np.ones_like(expected))
    session = Session(build_inference_graph(export_model))
    outputs = session.run_forward(ids.T.copy(), state, every_target, np.array([14, 2]))
    np.testing.assert_allclose(outputs.target_log_probs, expected.ravel(), atol=1e-4)
    np.testing.assert_allclose(outputs.log_probs, expected[[14, 2]], atol=1e-4)
    np.testing.assert_allclose(outputs.state, expected_state, atol=1e-4)

    for batch_size, sequence_length in ((1, 0), (0, 5)):
        empty_ids = ids[:batch_size, :sequence_length]
        log_probs, next_state = runtime.run(None, {"ids": empty_ids, "state": state[:batch_size]})
        assert log_probs.shape == (batch_size, sequence_length, vocab_size)
        np.testing.assert_array_equal(next_state, state[:batch_size])


def test_get_producer_returns_the_call_that_made_a_keras_tensor():
    inputs = keras.Input((4,))
    layer = keras.layers.Dense(2)
    layer(keras.Input((4,)))
    outputs = layer(inputs)
    producer = get_producer(outputs)
    assert producer.operation is layer
    assert producer.inputs[0] is inputs
    assert producer.outputs[0] is outputs


def test_int8_onnx_score_is_independent_of_its_batch(model, tmp_path):
    quantized_model = tf_ptb.load(model.export(tmp_path, "onnx", quantize=True))
    runtime = create_runtime((tmp_path / "model.onnx").read_bytes())
    ids = np.random.default_rng(0).integers(len(model.vocabulary), size=(8, 20), dtype=np.int32)
    state = np.zeros((8, model.network.state_size), np.float32)
    batched = runtime.run(None, {"ids": ids, "state": state})[0]
    np.testing.assert_allclose(runtime.run(None, {"ids": ids[:1], "state": state[:1]})[0], batched[:1], atol=1e-5)
    expected = [score.log_prob for score in model.score(RAW_SENTENCES)]
    actual = [score.log_prob for score in quantized_model.score(RAW_SENTENCES)]
    assert actual == pytest.approx(expected, rel=0.02)
    assert actual != pytest.approx(expected, abs=1e-4)


def test_export_over_the_protobuf_limit_is_rejected(model, tmp_path, monkeypatch):
    monkeypatch.setattr(litert_model, "_MAX_WEIGHT_BYTES", 100)
    monkeypatch.setattr("tf_ptb.export.onnx.standalone_graph._MAX_PROTOBUF_BYTES", 100)
    for export_format in ("litert", "onnx"):
        with pytest.raises(UsageError, match=f"--format={export_format} is limited to"):
            model.export(tmp_path, export_format)


@pytest.mark.parametrize(("export_format", "filename"), [("onnx", "model.onnx"), ("litert", "model.tflite")])
def test_export_is_smaller_when_quantized_and_overwrites_only_tf_ptb_exports(
    ptb_run, tmp_path, export_format, filename
):
    argv = ["export", ptb_run, f"--format={export_format}", f"--output={tmp_path}"]
    model_path = tmp_path / filename
    assert run_command_in_process(*argv).returncode == 0
    float32_size = model_path.stat().st_size
    assert run_command_in_process(*argv, "--quantize").returncode == 0
    assert model_path.stat().st_size < float32_size / 2
    assert (tmp_path / "vocab.txt").read_bytes() == (ptb_run / "vocab.txt").read_bytes()

    write_text(model_path, "third-party model")
    assert "other files" in run_command_in_process(*argv).stderr


def test_export_is_discarded_when_predictions_differ_from_model(model, tmp_path, monkeypatch):
    wrong_gate_order = [0, 1, 2, 3]
    monkeypatch.setitem(builder._RECURRENT_OPS, "LSTM", ("LSTM", wrong_gate_order))
    with pytest.raises(UsageError, match="differs from the model"):
        model.export(tmp_path / "onnx", "onnx")
    assert snapshot_directory(tmp_path) == {}
