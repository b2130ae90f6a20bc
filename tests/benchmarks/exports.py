"""Evaluates each ONNX and LiteRT export in a subprocess without TensorFlow: python -m tests.benchmarks.exports RUN...

With --python, the subprocess runs in another environment, which needs only onnxruntime and ai-edge-litert.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_ONNX_WINDOW_LENGTH = 500
_LITERT_WINDOW_LENGTH = 1


def load_export(directory):
    """Returns the export's forward function, its zero state and its window length T.

    The function takes ids [1, T] and a state, and returns log-probabilities [1, T, V] and the next state.
    """
    if (directory / "model.onnx").exists():
        import onnxruntime

        session = onnxruntime.InferenceSession(directory / "model.onnx")

        def run_onnx(ids, state):
            return session.run(None, {"ids": ids, "state": state})

        state_size = session.get_inputs()[1].shape[1]
        return run_onnx, np.zeros((1, state_size), np.float32), _ONNX_WINDOW_LENGTH

    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(directory / "model.tflite")).get_signature_runner("step")

    def run_litert(ids, state):
        outputs = runner(ids=ids, state=state)
        return outputs["log_probs"], outputs["next_state"]

    state_shape = runner.get_input_details()["state"]["shape"]
    return run_litert, np.zeros(state_shape, np.float32), _LITERT_WINDOW_LENGTH


def evaluate_export(directory):
    """Prints the peak memory in KiB after the first forward pass, then the total log-probability of ids.npy."""
    ids = np.load(directory / "ids.npy")
    run_forward, state, window_length = load_export(directory)
    run_forward(ids[None, :1], state)
    status_lines = Path("/proc/self/status").read_text().splitlines()
    print(next(line.split()[1] for line in status_lines if "VmHWM" in line), flush=True)
    total_log_prob = 0.0
    for start in range(0, len(ids) - 1, window_length):
        window = ids[start : start + window_length + 1]
        log_probs, state = run_forward(window[None, :-1], state)
        total_log_prob += log_probs[0, range(len(window) - 1), window[1:]].sum(dtype=np.float64)
    assert "tensorflow" not in sys.modules
    print(total_log_prob)


def evaluate_in_subprocess(python, directory):
    """Runs `evaluate_export` under `python`. Returns the cold start seconds, peak bytes and total log-probability."""
    start_time = time.perf_counter()
    with subprocess.Popen([python, __file__, "--read", directory], stdout=subprocess.PIPE) as process:
        peak_bytes = int(process.stdout.readline()) * 1024
        cold_start_seconds = time.perf_counter() - start_time
        return cold_start_seconds, peak_bytes, json.load(process.stdout)


def main():
    import tf_ptb

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    print("| run | export | MB | perplexity | relative difference | cold start, s | peak MB |")
    print("|---" * 7 + "|")
    for run in options.runs:
        model = tf_ptb.load(run)
        from tf_ptb.text.corpus import load_corpus

        ids = load_corpus(model.config, model.vocabulary, version=model._source.metadata.corpus_version).ids["test"]
        expected = model.evaluate()
        for export_format, quantize in itertools.product(["onnx", "litert"], [False, True]):
            with tempfile.TemporaryDirectory() as directory:
                export_directory = model.export(directory, export_format, quantize)
                model_bytes = max(path.stat().st_size for path in export_directory.iterdir())
                np.save(Path(directory, "ids.npy"), ids)
                cold_start_seconds, peak_bytes, log_prob = evaluate_in_subprocess(options.python, directory)
            perplexity = np.exp(-(log_prob + expected.spelling_log_prob) / expected.tokens)
            cells = [
                run.name,
                f"{export_format}, int8" if quantize else export_format,
                f"{model_bytes / 1e6:.1f}",
                f"{perplexity:.2f}",
                f"{perplexity / expected.perplexity - 1:+.3%}",
                f"{cold_start_seconds:.2f}",
                f"{peak_bytes / 1e6:.0f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        evaluate_export(Path(sys.argv[2]))
    else:
        main()
