"""Performance-critical pure functions on tensors. Sequences in this package are time-major: [T, B, ...]."""
