"""Model export: TensorFlow SavedModel, ONNX and LiteRT."""
