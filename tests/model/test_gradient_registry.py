"""Checks the behavior of TensorFlow's private gradient registry that `release_custom_gradients` depends on."""

import pytest
import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

from tf_ptb.model.gradient_registry import release_custom_gradients


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Discards the gradients that a test registers."""
    monkeypatch.setattr(gradient_registry, "_registry", dict(gradient_registry._registry))


@tf.custom_gradient
def triple_gradient(value):
    return tf.identity(value), lambda gradient: 3 * gradient


def register_custom_gradient():
    """Returns the name under which tracing registers a custom gradient. Eager calls register nothing."""
    existing_names = set(gradient_registry.list())
    tf.function(triple_gradient, autograph=False).get_concrete_function(tf.TensorSpec([]))
    (name,) = set(gradient_registry.list()) - existing_names
    return name


def test_release_custom_gradients_unregisters_custom_gradients_from_inside_the_context():
    with release_custom_gradients():
        name = register_custom_gradient()
    assert name not in gradient_registry.list()


def test_release_custom_gradients_keeps_all_other_gradients():
    earlier_name = register_custom_gradient()
    existing_names = set(gradient_registry.list())
    with release_custom_gradients():
        register_custom_gradient()
        tf.RegisterGradient("TfPtbTestOp")(lambda op, gradient: gradient)
    assert earlier_name in gradient_registry.list()
    assert set(gradient_registry.list()) == existing_names | {"TfPtbTestOp"}


def test_tape_uses_custom_gradient_after_it_is_released():
    @tf.function(autograph=False)
    def compute_gradient(value):
        with release_custom_gradients(), tf.GradientTape() as tape:
            tape.watch(value)
            output = triple_gradient(value)
        return tape.gradient(output, value)

    existing_names = set(gradient_registry.list())
    assert compute_gradient(tf.constant(1.0)).numpy() == 3
    assert set(gradient_registry.list()) == existing_names
