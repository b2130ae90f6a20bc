"""Shared test utilities: synthetic text, tiny configs, command runners and NumPy reference implementations."""

import contextlib
import io
import itertools
import json
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np

import tf_ptb
from tf_ptb import Config
from tf_ptb.config import Decoding, field_specs

ROOT = Path(__file__).parent.parent
SUBJECTS = ["The baker", "A sailor", "Zoë", "My aunt", "The café owner", "李明"]
VERBS = ["sells", "doesn't want", "paints", "counts"]
OBJECTS = ["12 boats", "the bread", "a naïve map", "3.5 apples", "北京"]
ENDINGS = [".", ", slowly.", "!"]
RAW_SENTENCES = [
    "The BAKER sells 12 boats.",
    "Zoe\u0308 doesn’t want 北京, slowly!",
    "café",
    "The firm's debt wasn't up 8%.",
]
EDGE_CASE_STRINGS = [
    *" \n\r\t'\"’.,-/\\$%0N\x01\x85\xa0\u2028\ufeff\u200d\u0301\u0323\u0308\u1161\u11a8İßaᄀ中한▁👍🏽",
    *RAW_SENTENCES,
]
EDGE_CASE_STRINGS += ["<eos>", "<unk>", "<sp>", "n't", "U.S"]
_GENERATE_SAMPLE_PATCH_TARGET = "tf_ptb.export.saved_model.generation.GraphGenerator.generate_sample"
# Config overrides that enable every feature of the newer presets on a tiny model.
ALL_FEATURES_CONFIG = {
    "cell": "cifg",
    "svd_embedding": True,
    "embedding_size": 8,
    "tie_weights": True,
    "adaptive_softmax": 5,
    "unigram_bias": True,
    "activation_penalty": 2,
    "keep_prob": 0.9,
    "keep_words": 0.9,
    "hide_rare_words": True,
    "schedule": "linear",
    "optimizer": "muon",
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "beta_1": 0.5,
    "beta_2": 0.99,
    "gate_outputs": True,
    "keep_recurrent": 0.8,
    "embedding_penalty": 1e-4,
    "average_weights": True,
    "lock_dropout": True,
}


def generate_corpus_text(line_count=400, seed=0):
    """Returns `line_count` random subject-verb-object sentences, one per line."""
    rng = random.Random(seed)
    return "".join(
        f"{rng.choice(SUBJECTS)} {rng.choice(VERBS)} {rng.choice(OBJECTS)}{rng.choice(ENDINGS)}\n"
        for _ in range(line_count)
    )


def generate_random_unicode(rng):
    """Returns a random, valid Unicode string that mixes `EDGE_CASE_STRINGS` with arbitrary code points."""
    edge_case_probability = 0.7
    latin_code_point_limit = 0x300

    def sample_fragment():
        if rng.random() < edge_case_probability:
            return rng.choice(EDGE_CASE_STRINGS)
        code_point_limit = rng.choice([latin_code_point_limit, sys.maxunicode + 1])
        return chr(rng.randrange(1, code_point_limit))

    fragment_count = rng.randrange(40)
    text = "".join(sample_fragment() for _ in range(fragment_count))
    return text.encode("utf-8", "replace").decode()  # Replaces surrogates.


def normalize_reference(text):
    """Applies the documented normalization of input files, independently of tf_ptb's implementation."""
    lines = re.split("\r\n|\r|\n", text.replace("\u00a0", " ").replace("\u202f", " "))
    lines = [line.lstrip("\ufeff") for line in lines]
    terminated_lines = [line.rstrip(" \t") for line in lines[:-1]]
    return unicodedata.normalize("NFC", "\n".join([*terminated_lines, lines[-1]]))


def write_text(path, text):
    path.write_bytes(text.encode("utf-8"))
    return path


@contextlib.contextmanager
def use_temporary_cache():
    """Yields a temporary directory, and points XDG_CACHE_HOME to a subdirectory of it."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{directory}/cache"):
        yield Path(directory)


def make_tiny_config(data_path, save_path, **overrides):
    defaults = {
        "hidden_size": 12,
        "num_layers": 2,
        "batch_size": 4,
        "num_steps": 6,
        "init_scale": 0.3,
        "tokenizer": "prose",
    }
    return Config(model="test", data_path=data_path, save_path=save_path, **(defaults | overrides))


def skip_export():
    """Mocks the SavedModel export, whose tracing takes longer than training a tiny run. Returns the started patcher."""
    patcher = mock.patch("tf_ptb.export.saved_model.writer.write_saved_model")
    patcher.start()
    return patcher


def train_without_export(config, quiet=True, sample=False):
    """Calls `tf_ptb.fit` without the SavedModel export and, unless `sample` is set, without TensorBoard's text sample.

    Tracing those two takes most of the time of a tiny run.
    """
    export_patcher = skip_export()
    try:
        with contextlib.nullcontext() if sample else mock.patch(_GENERATE_SAMPLE_PATCH_TARGET, return_value=""):
            return tf_ptb.fit(config, quiet=quiet)
    finally:
        export_patcher.stop()


def configure_two_devices():
    """Splits the CPU into two logical devices."""
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def create_model(config, vocab_size, precision="float32", token_counts=None):
    from tf_ptb.model import LanguageModel

    model = LanguageModel(vocab_size, config, config, config.batch_size, precision)
    model.initialize_weights(config.init_scale, config.seed, token_counts)
    return model


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def build_command_line(name, *arguments):
    return [sys.executable, "-m", f"tf_ptb.{name}", *map(str, arguments)]


def build_train_command_line(config):
    flags = [f"--{name}={value}" for name, value in config.overrides.items() if value is not None]
    return build_command_line("train", *flags)


def run_command(name, *arguments, stdin="", **environment):
    """Runs `python -m tf_ptb.<name>` in a subprocess, and returns the CompletedProcess."""
    return subprocess.run(
        build_command_line(name, *arguments),
        env=os.environ | environment,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        timeout=300,
    )


def run_command_in_process(name, *arguments):
    """Runs a command like `run_command`, but in the current process, which is much faster."""
    command_line = build_command_line(name, *arguments)
    argv = command_line[2:]  # Without `python -m`.
    stdout = io.StringIO()
    stderr = io.StringIO()
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            runpy.run_module(argv[0], run_name="__main__")
        except SystemExit as system_exit:
            return subprocess.CompletedProcess(command_line, system_exit.code, stdout.getvalue(), stderr.getvalue())


def generate_from_saved_model(saved_model, prompts, **options):
    """Returns the first continuation of each prompt, generated by a loaded SavedModel."""
    # Imported lazily: TensorFlow's memory in a benchmark process would count toward its child processes.
    import tensorflow as tf

    inputs = field_specs.to_dict(Decoding(seed=0)) | options | {"prompt": prompts}
    del inputs["stop"], inputs["repetition_penalty"]
    outputs = saved_model.signatures["generate_with"](**{name: tf.constant(value) for name, value in inputs.items()})
    return [text.decode() for text in outputs["text"].numpy()[:, 0]]


def read_last_checkpoint(run_directory):
    """Returns the arrays of the latest checkpoint by name, excluding the training progress."""
    with np.load(max((run_directory / "checkpoints").glob("*.npz"))) as arrays:
        return {name: arrays[name] for name in arrays if name != "position"}


def snapshot_directory(directory):
    """Returns the contents of each file under `directory` by path, excluding the lock file."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def compute_reference_log_probs(weights, ids):
    """Runs the LSTM language model in float64 NumPy on `ids` [T]. Returns next-token log-probabilities [T, V]."""
    embedding, *lstm_weights, output_kernel, output_bias = (weight.astype(np.float64) for weight in weights)
    activations = embedding[list(ids)]
    for input_kernel, recurrent_kernel, gate_bias in itertools.batched(lstm_weights, 3, strict=True):
        hidden_state = np.zeros(len(recurrent_kernel))
        cell_state = np.zeros(len(recurrent_kernel))
        outputs = []
        for step_input in activations:
            gates = np.split(step_input @ input_kernel + hidden_state @ recurrent_kernel + gate_bias, 4)
            input_gate, forget_gate, _, output_gate = (1 / (1 + np.exp(-gate)) for gate in gates)
            candidate = np.tanh(gates[2])
            cell_state = forget_gate * cell_state + input_gate * candidate
            hidden_state = output_gate * np.tanh(cell_state)
            outputs.append(hidden_state)
        activations = np.array(outputs)
    logits = activations @ output_kernel + output_bias
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def compute_reference_token_log_probs(model, tokens):
    """Returns the reference log-probability of each token after the first, for a model from `tf_ptb.load`."""
    token_to_id = {token: token_id for token_id, token in enumerate(model.vocabulary.tokens)}
    ids = [token_to_id.get(token, token_to_id["<unk>"]) for token in tokens]
    log_probs = compute_reference_log_probs(model.network.get_parameters(), ids[:-1])
    return log_probs[np.arange(len(ids) - 1), ids[1:]]
