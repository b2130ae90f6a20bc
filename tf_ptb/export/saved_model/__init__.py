"""The SavedModel and the TensorFlow ops inside it."""
