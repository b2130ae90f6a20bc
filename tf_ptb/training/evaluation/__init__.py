"""Evaluation of the Keras model."""
