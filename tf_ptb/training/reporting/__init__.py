"""Console output and TensorBoard summaries."""
