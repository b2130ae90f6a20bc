"""Compares a run's Python API, given raw text, with a plain ONNX Runtime script on its export, given ids.

python -m tests.benchmarks.inference RUN LINES NBEST

NBEST is JSON Lines of {"hyps": [{"text": ...}]}. The two sides take turns, and the peer uses its fastest batching.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import unicodedata
from pathlib import Path

import tf_ptb
from tests.benchmarks.onnx_peer import WORDS_PER_CALL_CANDIDATES, OnnxPeer
from tests.benchmarks.rows import SAMPLED_WORD_COUNT, SINGLE_LINE_CALL_COUNT
from tf_ptb.text.io import reading

_BULK_LINE_COUNT = 3000
_NBEST_LIST_COUNT = 40
# ONNX Runtime's threads spin for a moment after a call, which would slow the other side's turn.
_SETTLING_SECONDS = 0.05


def build_tasks(model, export_directory, lines, nbest_lists):
    """Returns each row's tf_ptb function and its peer's candidate functions. The latter return their token counts."""
    peer = OnnxPeer(export_directory)
    last_step_peer = OnnxPeer(export_directory, last_step_only=True)

    def encode_line(line):
        tokens = [unicodedata.normalize("NFD", token) for token in ["<eos>", *model.tokenize(line + "\n")]]
        return model.vocabulary.tokens_to_ids(tokens)[0]

    sequences = list(map(encode_line, lines))
    sequence_lists = [list(map(encode_line, hypotheses)) for hypotheses in nbest_lists]
    few_lines = lines[:SINGLE_LINE_CALL_COUNT]
    few_sequences = sequences[:SINGLE_LINE_CALL_COUNT]
    score_by_length = functools.partial(peer.score_batches, words_per_call=max(WORDS_PER_CALL_CANDIDATES))
    return {
        "score, one line a call": (
            lambda: [model.score([line]) for line in few_lines],
            [lambda: peer.score_single_lines(few_sequences)],
        ),
        "predict, one line a call": (
            lambda: [model.predict(line) for line in few_lines],
            [lambda: last_step_peer.predict_next_words(few_sequences)],
        ),
        "score in bulk": (
            lambda: model.score(lines),
            [functools.partial(peer.score_batches, sequences, size) for size in WORDS_PER_CALL_CANDIDATES],
        ),
        "n-best, one list a call": (
            lambda: [model.score(hypotheses) for hypotheses in nbest_lists],
            [
                lambda: sum(map(peer.score_padded_batch, sequence_lists)),
                lambda: sum(map(score_by_length, sequence_lists)),
            ],
        ),
        "sample one stream": (
            lambda: model.generate(max_tokens=SAMPLED_WORD_COUNT),
            [lambda: peer.sample_words(None)],
        ),
    }


def measure_seconds(function):
    time.sleep(_SETTLING_SECONDS)
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def select_evenly(items, count):
    return items[:: max(len(items) // count, 1)][:count]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "lines", "nbest"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--export", type=Path, help="the peer's export; default: a new one of RUN")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    non_blank_lines = filter(str.strip, reading.read_lines(options.lines, "utf-8"))
    lines = list(itertools.islice(non_blank_lines, _BULK_LINE_COUNT))
    records = select_evenly(list(map(json.loads, reading.read_lines(options.nbest, "utf-8"))), _NBEST_LIST_COUNT)
    nbest_lists = [[hypothesis["text"] for hypothesis in record["hyps"]] for record in records]
    with tempfile.TemporaryDirectory() as directory:
        if options.export is None:
            command = [sys.executable, "-m", "tf_ptb.export", options.run, "--format=onnx", f"--output={directory}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        tasks = build_tasks(tf_ptb.load(options.run), options.export or Path(directory), lines, nbest_lists)

    print("| task | tf_ptb tokens/s | peer tokens/s | ratio: median, range |\n|---|---|---|---|")
    for name, (run_tf_ptb, peer_candidates) in tasks.items():
        token_count = peer_candidates[0]()
        run_tf_ptb()
        run_peer = min(peer_candidates, key=measure_seconds)
        rounds = [(measure_seconds(run_tf_ptb), measure_seconds(run_peer)) for _ in range(options.rounds)]
        speeds = [f"{token_count / statistics.median(seconds):,.0f}" for seconds in zip(*rounds, strict=True)]
        ratios = [peer_seconds / tf_ptb_seconds for tf_ptb_seconds, peer_seconds in rounds]
        ratio = f"{statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}"
        print("|", " | ".join([name, *speeds, ratio]), "|", flush=True)


if __name__ == "__main__":
    main()
