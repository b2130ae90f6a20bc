"""Benchmarks, fuzzers and soak tests. Run each as `python -m tests.benchmarks.MODULE`."""

import os

from tf_ptb.utils.tensorflow_setup import set_environment_defaults

# ONNX Runtime sends telemetry unless this is set before it is imported. Child processes inherit the variable.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Some benchmarks import TensorFlow directly, and must time the same kernels as the commands.
set_environment_defaults()
