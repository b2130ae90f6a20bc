"""ONNX graphs derived from the Keras model: the exported model.onnx, and the graph behind `tf_ptb.load`."""
