"""The loaded model: scoring, evaluation, generation and autocomplete on ONNX Runtime, without TensorFlow."""
