"""Tests the training loop against built-in Keras layers with autodiff, and the learning rate schedules."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.reference_model import ReferenceModel, compute_relative_error
from tests.support import create_model
from tf_ptb import Config
from tf_ptb.model.dropout import Dropout, sample_dropout_mask
from tf_ptb.text.batches import Batches
from tf_ptb.training.loop import Schedule, TrainingLoop

# Relative to each tensor's norm.
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
VOCAB_SIZE = 11
STEPS_PER_EPOCH = 3
# max_grad_norm is low enough that every step is clipped.
CLIPPED_CONFIG = {"hidden_size": 13, "batch_size": 9, "num_steps": 5, "max_grad_norm": 0.3}


def make_config(**overrides):
    return Config(**{"init_scale": 0.5, "learning_rate": 0.7, "max_grad_norm": 1000} | overrides)


def create_test_case(config, precision="float32"):
    """Returns a model with random weights, a ReferenceModel with the same weights, and an epoch of random ids.

    The ids are int32 [B, STEPS_PER_EPOCH * T + 1].
    """
    model = create_model(config, VOCAB_SIZE, precision)
    rng = np.random.default_rng(1)
    model.set_parameters(
        [rng.uniform(-0.5, 0.5, parameter.variable.shape).astype(np.float32) for parameter in model.parameters]
    )
    ids = rng.integers(VOCAB_SIZE, size=(config.batch_size, STEPS_PER_EPOCH * config.num_steps + 1), dtype=np.int32)
    return model, ReferenceModel(model.get_parameters(), config.cell, config.batch_size), ids


def split_windows(ids, config):
    """Splits an epoch of `ids` into one window, [B, T + 1], per step."""
    bptt_length = config.num_steps
    return [ids[:, step * bptt_length : (step + 1) * bptt_length + 1] for step in range(STEPS_PER_EPOCH)]


def create_loop(config, model):
    """Returns a TrainingLoop over a corpus of STEPS_PER_EPOCH batches."""
    ids = np.arange(config.batch_size * (STEPS_PER_EPOCH * config.num_steps + 1), dtype=np.int32) % VOCAB_SIZE
    return TrainingLoop(model, Batches(ids, config.batch_size, config.num_steps), config)


def iterate_training(loop, config, steps_per_execution):
    """Trains to the last step, and yields the StepMetrics of each graph call."""
    schedule = Schedule(config, loop.batches.steps_per_epoch)
    step = 0
    while step < schedule.last_step:
        step_metrics = loop.train_steps(schedule, step, steps_per_execution)
        step += len(step_metrics.losses)
        yield step_metrics


def compute_loss_and_gradients(model, window, seed):
    """Returns the loss of `window`, [B, T + 1], averaged over the batch, its gradients, and the final state."""
    with tf.GradientTape() as tape:
        state = model.initial_state(len(window))
        log_probs, state = model(window[:, :-1], state, training=True, targets=window[:, 1:], seed=seed)
        loss = -tf.reduce_sum(log_probs) / len(window)
    return float(loss), tape.gradient(loss, [parameter.variable for parameter in model.parameters]), state


@pytest.fixture
def keras_lstm_calls(monkeypatch, on_gpu):
    """A list of the model's keras.layers.LSTM layers, in call order. Also mocks a visible GPU if `on_gpu` is set."""
    called_layers = []
    original_call = keras.layers.LSTM.call

    @functools.wraps(original_call)
    def record_call(layer, *args, **kwargs):
        if not layer.stateful:  # Only ReferenceModel's layers are stateful.
            called_layers.append(layer)
        return original_call(layer, *args, **kwargs)

    monkeypatch.setattr(keras.layers.LSTM, "call", record_call)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: ["GPU:0"] if on_gpu else [])
    return called_layers


@pytest.mark.parametrize(
    ("precision", "overrides"),
    [
        ("float32", CLIPPED_CONFIG),
        ("float32", {"hidden_size": 7, "batch_size": 1, "num_steps": 1, "num_layers": 3}),
        ("float32", CLIPPED_CONFIG | {"cell": "cifg"}),
        ("float32", CLIPPED_CONFIG | {"cell": "gru"}),
        ("float32", {"hidden_size": 5, "batch_size": 3, "num_steps": 7, "cell": "rnn"}),
        ("bfloat16", CLIPPED_CONFIG),
        ("bfloat16", CLIPPED_CONFIG | {"cell": "cifg"}),
        ("bfloat16", CLIPPED_CONFIG | {"cell": "gru"}),
        ("bfloat16", CLIPPED_CONFIG | {"cell": "rnn"}),
    ],
    ids=str,
)
def test_consecutive_steps_match_reference_model(precision, overrides):
    config = make_config(**overrides)
    model, reference, ids = create_test_case(config, precision)
    loop = create_loop(config, model)
    tolerance = TOLERANCE[precision]
    expects_clipping = "max_grad_norm" in overrides
    for step, window in enumerate(split_windows(ids, config)):
        previous_weights = model.get_parameters()
        step_metrics = loop.run_steps(window, step, [config.learning_rate])
        expected_loss, expected_gradients = reference.compute_loss_and_gradients(window)
        expected_norm = reference.apply_sgd_update(expected_gradients, config.learning_rate, config.max_grad_norm)
        assert (expected_norm > config.max_grad_norm) == expects_clipping
        assert step_metrics.losses[0] * config.num_steps == pytest.approx(expected_loss, rel=tolerance)
        assert step_metrics.gradient_norms[0] == pytest.approx(expected_norm, rel=tolerance)
        assert compute_relative_error(model.state.numpy(), reference.get_state()) < tolerance

        step_size = config.learning_rate * min(1, config.max_grad_norm / expected_norm)
        for previous_weight, weight, expected_gradient, expected_weight in zip(
            previous_weights, model.get_parameters(), expected_gradients, reference.model.get_weights(), strict=True
        ):
            # A gradient recovered from the update includes the float32 rounding error of the weights.
            gradient = (previous_weight - weight) / step_size
            rounding_error = 1e-7 * np.linalg.norm(previous_weight) / step_size
            max_error = tolerance * np.linalg.norm(expected_gradient) + rounding_error
            assert np.linalg.norm(gradient - expected_gradient) <= max_error
            assert compute_relative_error(weight, expected_weight) < tolerance


@pytest.mark.parametrize("penalty", [{"activation_penalty": 3}, {"embedding_penalty": 0.02}], ids=str)
def test_penalty_changes_gradients_but_not_reported_loss(penalty):
    config = make_config(**CLIPPED_CONFIG, **penalty)
    model, reference, ids = create_test_case(config)
    window = split_windows(ids, config)[0]
    expected_loss, expected_gradients = reference.compute_loss_and_gradients(window, **penalty)
    reference.apply_sgd_update(expected_gradients, config.learning_rate, config.max_grad_norm)
    step_metrics = create_loop(config, model).run_steps(window, 0, [config.learning_rate])
    assert step_metrics.losses[0] * config.num_steps == pytest.approx(expected_loss, rel=1e-5)
    errors = map(compute_relative_error, model.get_parameters(), reference.model.get_weights(), strict=True)
    assert max(errors) < TOLERANCE["float32"]


def test_weight_average_has_polynomial_decay():
    config = make_config(**CLIPPED_CONFIG, average_weights=True)
    model, _, ids = create_test_case(config)
    loop = create_loop(config, model)
    loop.warm_up()
    weight_history = []
    for step, window in enumerate(split_windows(ids, config)):
        loop.run_steps(window, step, [config.learning_rate])
        weight_history.append(model.get_parameters())
    for average, *values in zip(loop.optimizer.averages, *weight_history, strict=True):
        # The coefficient of the zero-based step t is (t + 6 choose 6).
        np.testing.assert_allclose(average, np.average(values, axis=0, weights=[1, 7, 28]), atol=1e-6)


def test_run_steps_carries_hidden_state_between_steps_of_one_call():
    config = make_config(**CLIPPED_CONFIG)
    model, reference, ids = create_test_case(config)
    windows = split_windows(ids, config)
    loop = create_loop(config, model)
    loop.warm_up()
    losses = loop.run_steps(ids, 0, np.zeros(STEPS_PER_EPOCH)).losses * config.num_steps
    expected_losses = [reference.compute_loss_and_gradients(window)[0] for window in windows]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    model.reset_states()
    loss_from_zero_state = loop.run_steps(windows[1], 1, [0.0]).losses[0] * config.num_steps
    assert abs(loss_from_zero_state / losses[1] - 1) > 1e-3


@pytest.mark.parametrize(
    ("on_gpu", "overrides"),
    [(False, {}), (True, {}), (False, {"lock_dropout": True})],
    ids=["cpu_kernels", "gpu_keras_layers", "variational"],
)
def test_dropout_between_layers_has_one_mask_per_time_step_unless_variational(on_gpu, overrides, keras_lstm_calls):
    config = make_config(**CLIPPED_CONFIG, keep_prob=0.6, **overrides)
    model, reference, ids = create_test_case(config)
    window = split_windows(ids, config)[0]
    seed = tf.constant([3, 4])
    activation_shape = [config.num_steps, config.batch_size, config.hidden_size]
    mask_shape = [1, *activation_shape[1:]] if config.lock_dropout else activation_shape
    masks = []
    for mask_index in range(config.num_layers + 1):
        mask = sample_dropout_mask(mask_shape, config.keep_prob, seed, mask_index, tf.float32)
        masks.append(np.broadcast_to(mask, activation_shape).swapaxes(0, 1))

    loss, gradients, state = compute_loss_and_gradients(model, window, seed)
    assert keras_lstm_calls == (list(model.recurrent_layers) if on_gpu else [])
    expected_loss, expected_gradients = reference.compute_loss_and_gradients(window, masks)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert compute_relative_error(state, reference.get_state()) < TOLERANCE["float32"]
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(tf.convert_to_tensor(gradient), expected) < TOLERANCE["float32"]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_dropconnect_matches_reference_model_with_masked_recurrent_kernels(on_gpu, keras_lstm_calls):
    config = make_config(**CLIPPED_CONFIG, keep_recurrent=0.6)
    model, reference, ids = create_test_case(config)
    window = split_windows(ids, config)[0]
    dropout = Dropout(config, tf.constant([3, 4]), num_layers=2)
    kernel_shape = [config.hidden_size, 4 * config.hidden_size]
    first_mask = dropout.sample_recurrent_mask(kernel_shape, 1, "float32").numpy()
    second_mask = dropout.sample_recurrent_mask(kernel_shape, 2, "float32").numpy()
    # The two layers' masks are independent.
    assert np.mean((first_mask > 0) & (second_mask > 0)) == pytest.approx(0.6**2, abs=0.06)
    # Parameters 2 and 5 are the recurrent kernels.
    masks = [1.0] * len(model.parameters)
    masks[2] = first_mask
    masks[5] = second_mask
    reference.model.set_weights([weight * mask for weight, mask in zip(model.get_parameters(), masks, strict=True)])

    loss, gradients, _ = compute_loss_and_gradients(model, window, dropout.seed)
    assert keras_lstm_calls == []
    expected_loss, expected_gradients = reference.compute_loss_and_gradients(window)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for gradient, expected, mask in zip(gradients, expected_gradients, masks, strict=True):
        assert compute_relative_error(tf.convert_to_tensor(gradient), expected * mask) < TOLERANCE["float32"]


def test_train_steps_resets_hidden_state_only_at_epoch_start(monkeypatch):
    config = make_config(**CLIPPED_CONFIG, total_epoch=3)
    model, _, _ = create_test_case(config)
    loop = create_loop(config, model)
    is_state_zero_by_step = {}
    original_run_steps = loop.run_steps

    def record_state(ids, first_step, learning_rates):
        is_state_zero_by_step[first_step] = not model.state.numpy().any()
        return original_run_steps(ids, first_step, learning_rates)

    monkeypatch.setattr(loop, "run_steps", record_state)
    step_counts = [len(step_metrics.losses) for step_metrics in iterate_training(loop, config, steps_per_execution=2)]
    assert step_counts == [2, 1] * 3
    assert is_state_zero_by_step == {0: True, 2: False, 3: True, 5: False, 6: True, 8: False}


def test_clip_warmup_raises_clipping_norm_linearly_from_half():
    config = make_config(**CLIPPED_CONFIG, clip_warmup_steps=2, total_epoch=1)
    model, _, _ = create_test_case(config)
    weight_history = [np.concatenate(model.get_parameters(), axis=None)]
    for _ in iterate_training(create_loop(config, model), config, steps_per_execution=1):
        weight_history.append(np.concatenate(model.get_parameters(), axis=None))
    update_norms = np.linalg.norm(np.diff(weight_history, axis=0), axis=1)
    assert update_norms / config.learning_rate == pytest.approx([0.15, 0.225, 0.3], rel=1e-4)


def test_staircase_schedule_decays_at_epoch_boundaries():
    learning_rates = Schedule(Config(), steps_per_epoch=2).get_learning_rates(np.arange(14))
    assert learning_rates.tolist() == [1] * 8 + [0.5, 0.5, 0.25, 0.25, 0.125, 0.125]


def test_linear_schedule_is_constant_then_decays_to_zero():
    schedule = Schedule(Config(schedule="linear", total_epoch=2, learning_rate=7), steps_per_epoch=5)
    assert schedule.get_learning_rates(np.arange(11)) == pytest.approx([7, 7, 7, 7, 6, 5, 4, 3, 2, 1, 0])
