"""ONNX Runtime on tf_ptb's float32 export, whose recurrent layers are ONNX's fused ops."""

import functools
import itertools
import math

import numpy as np
import onnx
import onnxruntime

from tests.benchmarks.rows import SAMPLED_WORD_COUNT, TOP_K

WORDS_PER_CALL_CANDIDATES = (200, 500)


class OnnxPeer:
    """Runs the inference tasks on an export. Each task's method returns the number of tokens that it processed.

    A sequence is the ids of a line, with <eos> at both ends. Tokenization is not timed.
    """

    def __init__(self, export_directory, last_step_only=False):
        model = onnx.load(export_directory / "model.onnx")
        if last_step_only:
            _keep_last_step(model.graph)
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.state_size = self.session.get_inputs()[1].shape[1]

    def run_forward(self, ids, state=None):
        """Returns the log-probabilities [B, T, V] and the next state for `ids` [B, T]."""
        if state is None:
            state = np.zeros((len(ids), self.state_size), np.float32)
        return self.session.run(None, {"ids": ids, "state": state})

    def compute_log_probs(self, ids, state=None):
        """Returns each sequence's total log-probability [B] and the next state for `ids` [B, T + 1]."""
        log_probs, state = self.run_forward(ids[:, :-1], state)
        return np.take_along_axis(log_probs, ids[:, 1:, None], 2).sum(axis=(1, 2)), state

    def score_batches(self, sequences, words_per_call):
        """Scores `sequences` in batches of equal length, which need no padding."""
        sequences = sorted(sequences, key=len)
        for length, group in itertools.groupby(sequences, len):
            ids = np.array(list(group), np.int32)
            batch_count = min(math.ceil(len(ids) * length / words_per_call), len(ids))
            for batch in np.array_split(ids, batch_count):
                self.compute_log_probs(batch)
        return sum(len(sequence) - 1 for sequence in sequences)

    def evaluate_stream(self, sequences, words_per_call):
        stream = np.array([[token_id for sequence in sequences for token_id in sequence[1:]]], np.int32)
        state = None
        for start in range(0, stream.size - 1, words_per_call):
            _, state = self.compute_log_probs(stream[:, start : start + words_per_call + 1], state)
        return stream.size - 1

    def score_padded_batch(self, sequences):
        """Scores `sequences` in one call, padded to the longest."""
        lengths = np.array([len(sequence) for sequence in sequences])
        ids = np.zeros((len(sequences), lengths.max()), np.int32)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence)] = sequence
        log_probs, _ = self.run_forward(ids[:, :-1])
        is_target = np.arange(1, ids.shape[1]) < lengths[:, None]
        np.take_along_axis(log_probs, ids[:, 1:, None], 2)[..., 0].sum(axis=1, where=is_target)
        return int(is_target.sum())

    def score_single_lines(self, sequences):
        for sequence in sequences:
            self.compute_log_probs(np.array([sequence], np.int32))
        return sum(len(sequence) - 1 for sequence in sequences)

    def predict_next_words(self, sequences):
        prompts = [np.array([sequence[:-1]], np.int32) for sequence in sequences]
        for ids in prompts:
            log_probs, _ = self.run_forward(ids)
            np.argpartition(log_probs[0, -1], -TOP_K)
        return sum(ids.size for ids in prompts)

    def sample_words(self, _sequences):
        last_id = np.zeros((1, 1), np.int32)
        state = None
        rng = np.random.default_rng(0)
        for _ in range(SAMPLED_WORD_COUNT):
            log_probs, state = self.run_forward(last_id, state)
            cumulative_probs = np.exp(log_probs[0, 0]).cumsum()
            last_id[0, 0] = cumulative_probs.searchsorted(np.float32(rng.random()) * cumulative_probs[-1])
        return SAMPLED_WORD_COUNT


def _keep_last_step(graph):
    """Edits `graph` to compute the output layer only at the last time step, which is all that a prediction needs."""
    index, recurrence = next((index, node) for index, node in enumerate(graph.node) if node.op_type == "If")
    features_name = recurrence.output[0]
    recurrence.output[0] = "all_steps"
    graph.node[-1].input[1] = "one_step_shape"  # The final Reshape.
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 1, -1]), "one_step_shape"))
    graph.node.insert(index + 1, onnx.helper.make_node("Gather", ["all_steps", "last"], [features_name]))


def create_candidates(workload, export_name="onnx"):
    peer = OnnxPeer(workload.run_directory / export_name, last_step_only=workload.task == "predict")
    run_task = {
        "score": peer.score_batches,
        "perplexity": peer.evaluate_stream,
        "line": peer.score_single_lines,
        "predict": peer.predict_next_words,
        "sample": peer.sample_words,
    }[workload.task]
    token_ids = {token: token_id for token_id, token in enumerate(workload.tokens)}
    sequences = [[token_ids[word] for word in ["<eos>", *line.split(), "<eos>"]] for line in workload.get_input_lines()]
    if workload.task in ("score", "perplexity"):
        return {
            f"{words_per_call} words": functools.partial(run_task, sequences, words_per_call)
            for words_per_call in WORDS_PER_CALL_CANDIDATES
        }
    return {"default": functools.partial(run_task, sequences)}
