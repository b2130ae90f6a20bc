"""The only module that uses TensorFlow's private gradient registry."""

import contextlib
from collections.abc import Iterator

from tensorflow.python.framework.ops import gradient_registry

_CUSTOM_GRADIENT_PREFIX = "CustomGradient-"


@contextlib.contextmanager
def release_custom_gradients() -> Iterator[None]:
    """Unregisters, on exit, the `tf.custom_gradient` functions that were registered inside the context.

    Use it around a `tf.GradientTape`. TensorFlow never removes these entries, so each would leak its graph and model.
    """
    existing_names = set(gradient_registry.list())
    yield
    for name in set(gradient_registry.list()) - existing_names:
        if name.startswith(_CUSTOM_GRADIENT_PREFIX):
            del gradient_registry._registry[name]
