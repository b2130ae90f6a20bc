import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.reference_model import REFERENCE_LAYERS
from tests.support import create_model
from tf_ptb import Config, UsageError
from tf_ptb.model import RecurrentStack, keras_file

VOCAB_SIZE = 9


def test_keras_call_matches_reference_cell():
    inputs = tf.random.normal([2, 4, 3], seed=0)
    stack = RecurrentStack(5, cell="cifg")
    reference = REFERENCE_LAYERS["cifg"](5, return_sequences=True, return_state=True)
    stack.build(inputs.shape)
    expected = reference(inputs)
    stack.set_weights(reference.get_weights())
    for actual_tensor, expected_tensor in zip(stack.layers[0](inputs), expected, strict=True):
        np.testing.assert_allclose(actual_tensor, expected_tensor, atol=1e-6)


def test_training_graph_on_gpu_differentiates_through_cudnn(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    stack = RecurrentStack(5, cell="cifg")
    stack.build((2, 4, 3))

    @tf.function(autograph=False)
    def compute_gradients():
        with tf.GradientTape() as tape:
            outputs, _ = stack(tf.ones([2, 4, 3]), training=True)
        return tape.gradient(outputs, stack.weights)

    graph = compute_gradients.get_concrete_function().graph
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= {operation.type for operation in graph.get_operations()}
    assert [gradient.shape for gradient in graph.structured_outputs] == [(3, 15), (5, 15), (15,)]


def test_model_file_holds_builtin_lstm_and_loads_only_while_its_gates_are_coupled(tmp_path):
    config = Config(hidden_size=6, batch_size=1, cell="cifg", init_scale=0.8)
    model = create_model(config, VOCAB_SIZE)
    path = tmp_path / "model.keras"
    keras_file.save_model(keras_file.build_export_model(model), path)
    keras_model = keras.saving.load_model(path)
    assert [type(layer) for layer in keras_model.layers[1:-1]] == [keras.layers.LSTM] * 2
    ids = np.array([[1, 4, 4, 8, 0]])
    np.testing.assert_allclose(keras_model(ids), model(ids), atol=1e-5)

    loaded_model = create_model(config.replace(init_scale=0.1), VOCAB_SIZE)
    keras_file.load_weights(loaded_model, path)
    np.testing.assert_equal(loaded_model.get_parameters(), model.get_parameters())

    keras_model.layers[1].cell.bias.assign(np.ones(24))
    keras_model.save(path)
    with pytest.raises(UsageError, match="cell=cifg"):
        keras_file.load_weights(loaded_model, path)
