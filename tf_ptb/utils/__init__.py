"""Atomic I/O, paths, the cache directory and TensorFlow's start-up."""
