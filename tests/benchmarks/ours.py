"""The tf_ptb backend of the comparison: its training loop, its Python API and its SavedModel."""

import contextlib
import time

import numpy as np
import tensorflow as tf

import tf_ptb
from tests.benchmarks.rows import SAMPLED_WORD_COUNT, Workload
from tests.support import generate_from_saved_model
from tf_ptb.model.shapes import count_macs_per_token, get_cluster_ranges
from tf_ptb.text.corpus import load_corpus
from tf_ptb.training.launcher import open_trainer, prepare_training
from tf_ptb.training.precision import resolve_precision
from tf_ptb.training.reporting.console import ConsoleReporter
from tf_ptb.training.run_config import resolve_run

_FLOPS_PER_MAC = 2
_TRAINING_MATMULS_PER_WEIGHT = 3  # One in the forward pass and two in the backward pass.
_INFERENCE_MODEL_TRAINING_STEPS = 200
_MATMUL_SIZE = 2048
_MATMUL_REPEATS = 12
_EPOCH_COUNT = 1000  # More than any benchmark can finish.

# Keeps each trainer open until the worker process exits.
_open_trainers = contextlib.ExitStack()


def create_workload(row, row_name, directory):
    """Returns the workload of `row`. For an inference task, trains and exports its model unless that exists."""
    config = row.create_config(directory)
    is_training = row.task == "train"
    run_directory = directory / (row_name if is_training else f"trained-{config.model}")
    if not is_training and not run_directory.exists():
        tf_ptb.fit(config.replace(save_path=run_directory, max_steps=_INFERENCE_MODEL_TRAINING_STEPS), quiet=True)
        for export_name in ("onnx", "int8"):
            tf_ptb.load(run_directory).export(run_directory / export_name, "onnx", quantize=export_name == "int8")
    corpus = load_corpus(config)
    tokens = corpus.vocabulary.tokens
    # A full next-token distribution needs every tail cluster, so it costs as much as a full softmax.
    architecture = config.replace(adaptive_softmax=0) if row.task in ("sample", "predict") else config
    flops_per_word = _FLOPS_PER_MAC * count_macs_per_token(architecture, corpus.counts["train"])
    if is_training:
        flops_per_word *= _TRAINING_MATMULS_PER_WEIGHT
    return Workload(
        task=row.task,
        config=config,
        tokens=tokens,
        train_ids=np.array(corpus.ids["train"]),
        cluster_ranges=get_cluster_ranges(config, len(tokens)),
        flops_per_word=flops_per_word,
        run_directory=run_directory,
    )


def measure_peak_matmul_flops(workload):
    """Returns the peak FLOP/s of a large matmul in the dtype that `workload` uses."""
    dtype = resolve_precision(workload.config.precision) if workload.task == "train" else tf.float32
    matrix = tf.cast(tf.random.normal([_MATMUL_SIZE, _MATMUL_SIZE]), dtype)
    matmul = tf.function(tf.matmul)
    seconds = []
    for _ in range(_MATMUL_REPEATS):
        start_time = time.perf_counter()
        matmul(matrix, matrix)
        seconds.append(time.perf_counter() - start_time)
    return _FLOPS_PER_MAC * _MATMUL_SIZE**3 / min(seconds)


def create_candidates(workload, use_saved_model):
    if workload.task == "train":
        return {"default": _create_training_task(workload)}
    create_tasks = _create_saved_model_tasks if use_saved_model else _create_python_api_tasks
    tasks = create_tasks(workload.run_directory, workload.get_input_lines())
    return {"default": tasks[workload.task]}


def _create_training_task(workload):
    """Returns a function that runs one iteration of the outer training loop and returns its token count."""
    config = workload.config.replace(save_path=workload.run_directory, total_epoch=_EPOCH_COUNT, max_epoch=_EPOCH_COUNT)
    resolved_run = resolve_run(config)
    reporter = ConsoleReporter(quiet=True)
    setup = prepare_training(resolved_run, tf.distribute.get_strategy(), reporter)
    trainer = _open_trainers.enter_context(open_trainer(resolved_run, setup, reporter, time.monotonic()))
    trainer.prepare_loop()

    def run_iteration():
        first_step = trainer.progress.step
        trainer.run_iteration()
        return (trainer.progress.step - first_step) * setup.loop.batches.tokens_per_batch

    return run_iteration


def _create_saved_model_tasks(run_directory, lines):
    saved_model = tf.saved_model.load(str(run_directory / "saved_model"))

    def score_lines(batch):
        outputs = saved_model.signatures["serving_default"](text=tf.constant(batch))
        return int(outputs["tokens"].numpy().sum())

    def sample_words():
        generate_from_saved_model(saved_model, [""], max_tokens=SAMPLED_WORD_COUNT)
        return SAMPLED_WORD_COUNT

    return {
        "score": lambda: score_lines(lines),
        "line": lambda: sum(score_lines([line]) for line in lines),
        "sample": sample_words,
    }


def _create_python_api_tasks(run_directory, lines):
    model = tf_ptb.load(run_directory)

    def score_lines(batch):
        return sum(score.tokens for score in model.score(batch))

    def predict_next_words():
        for line in lines:
            model.predict(line)
        # A prompt has one more word than spaces, plus the leading <eos>.
        return sum(line.count(" ") + 2 for line in lines)

    return {
        "score": lambda: score_lines(lines),
        "line": lambda: sum(score_lines([line]) for line in lines),
        "perplexity": lambda: model.evaluate(lines).tokens,
        "sample": lambda: len(model.continuations(max_tokens=SAMPLED_WORD_COUNT)[0].tokens),
        "predict": predict_next_words,
    }
