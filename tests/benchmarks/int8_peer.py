"""ONNX Runtime on the export with int8 weights. It computes in float32 too, so it runs only with `--peers int8`."""

from tests.benchmarks import onnx_peer


def create_candidates(workload):
    return onnx_peer.create_candidates(workload, "int8")
