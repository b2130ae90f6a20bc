"""Measures the latency of each command, API call and SavedModel signature on small and large inputs.

python -m tests.benchmarks.waits RUN
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tf_ptb
from tests.support import build_command_line, read_metrics
from tf_ptb.utils.tensorflow_setup import import_tensorflow

_LINE_COUNT = 100_000
_LONG_PROMPT_LENGTH = 100_000
_SKIPPED_TOKEN_COUNT = 100  # The start of vocab.txt has the special tokens and the most frequent words.
_CONTEXT = "He said that"


def time_process(label, argv, stop_marker=None):
    """Prints the wall time and peak memory of a process, and returns the seconds.

    If `stop_marker` is set, the process is killed as soon as its stderr contains that text.
    """
    start_time = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if stop_marker and stop_marker in line:
                process.kill()
                break
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status and not stop_marker:
        raise SystemExit(f"{label} failed with exit code {os.waitstatus_to_exitcode(wait_status)}.")
    seconds = time.perf_counter() - start_time
    print(f"| {label} | {seconds:.2f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB |", flush=True)
    return seconds


def time_call(label, function, repeat_count=3):
    """Prints the duration of the first call of `function`, and the minimum over `repeat_count` further calls."""
    seconds = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    warm_duration = f"{1000 * min(seconds[1:]):.1f} ms" if repeat_count else ""
    print(f"| {label} | {seconds[0]:.2f} s | {warm_duration} |", flush=True)


def time_training(directory):
    argv = build_command_line("train", f"--save_path={directory / 'run'}")
    time_process("`train`, to its first step", argv, stop_marker="epoch 1/")

    run_directory = directory / "quick"
    argv = build_command_line("train", "--model=quick", f"--save_path={run_directory}")
    total_seconds = time_process("`train --model=quick`", argv)
    config = tf_ptb.Config(model="quick")
    word_count = read_metrics(run_directory)[-1]["step"] * config.batch_size * config.num_steps
    training_seconds = word_count / json.loads((run_directory / "results.json").read_text())["words_per_second"]
    print(f"| the same, excluding training steps | {total_seconds - training_seconds:.2f} s | |")


def time_commands(run_directory, lines, temp_directory):
    small_input = temp_directory / "small.txt"
    small_input.write_text(lines[0], encoding="utf-8")
    large_input = temp_directory / "large.txt"
    large_input.write_text("\n".join(lines), encoding="utf-8")

    def time_command(label, command, *arguments):
        time_process(label, build_command_line(command, run_directory, *arguments))

    print("| command | time | peak memory |\n|---|---|---|")
    time_process("`import tensorflow` only", [sys.executable, "-c", "import tensorflow"])
    time_process("`train --help`", build_command_line("train", "--help"))
    time_training(temp_directory)
    for command in ("score", "evaluate"):
        time_command(f"`{command}`, one line", command, small_input)
        time_command(f"`{command}`, {_LINE_COUNT:,} lines", command, large_input)
    label = f"`score`, {_LINE_COUNT:,} lines, with a context and per word"
    time_command(label, "score", large_input, f"--context={_CONTEXT}", "--per_word")
    time_command("`predict`", "predict", "--prompt=The market")
    time_command("`suggest`", "suggest", "--prompt=The mar")
    for token_count in (100, 100_000):
        time_command(f"`generate`, {token_count:,} tokens", "generate", f"--max_tokens={token_count}")
    for export_format in ("saved_model", "onnx", "litert"):
        flags = [f"--format={export_format}", f"--output={temp_directory / export_format}"]
        time_command(f"`export`, {export_format}", "export", *flags)


def time_api_calls(run_directory, lines):
    import_tensorflow()
    import tensorflow as tf

    print("\n| call | first call | warm call |\n|---|---|---|")
    time_call("`tf_ptb.load`", lambda: tf_ptb.load(run_directory))
    model = tf_ptb.load(run_directory)
    signatures = tf.saved_model.load(str(run_directory / "saved_model")).signatures
    batch_functions = {
        "`score`": model.score,
        "`score`, with a context and per word": lambda text: model.score(text, _CONTEXT, per_word=True),
        "`perplexity`": model.perplexity,
        "SavedModel `serving_default`": lambda text: signatures["serving_default"](text=tf.constant(text)),
        "SavedModel `score_with`": lambda text: signatures["score_with"](
            text=tf.constant(text), context=tf.constant([_CONTEXT]), eos=tf.constant(True)
        ),
        "SavedModel `tokenize`": lambda text: signatures["tokenize"](text=tf.constant(text)),
        "`extend`": lambda text: model.extend(model.start(), text),
    }
    for label, function in batch_functions.items():
        time_call(f"{label}, one line", functools.partial(function, lines[:1]))
        time_call(f"{label}, {_LINE_COUNT:,} lines", functools.partial(function, lines), repeat_count=0)
    for name in ("predict", "generate"):
        time_call(f"`{name}`", functools.partial(getattr(model, name), lines[0]))
        time_call(f"SavedModel `{name}`", lambda name=name: signatures[name](prompt=tf.constant(lines[:1])))
    prompts = (line[:-1] for line in lines)
    time_call("`suggest`", lambda: model.suggest(next(prompts)))
    time_call(
        f"`predict`, a prompt of {_LONG_PROMPT_LENGTH:,} characters",
        lambda: model.predict("\n".join(lines)[:_LONG_PROMPT_LENGTH]),
        repeat_count=0,
    )


def generate_lines(run_directory):
    """Returns deterministic lines of 2 to 6 consecutive vocabulary entries, each starting 7 entries after the last."""
    words = (run_directory / "vocab.txt").read_text(encoding="utf-8").split()[_SKIPPED_TOKEN_COUNT:]
    return [
        " ".join(words[(7 * line_index + word_index) % len(words)] for word_index in range(2 + line_index % 5))
        for line_index in range(_LINE_COUNT)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run_directory = parser.parse_args().run
    lines = generate_lines(run_directory)
    with tempfile.TemporaryDirectory() as temp_directory:
        time_commands(run_directory, lines, Path(temp_directory))
    time_api_calls(run_directory, lines)


if __name__ == "__main__":
    main()
