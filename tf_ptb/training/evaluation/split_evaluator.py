"""Perplexity and bits per byte of each split, keyed as in metrics.jsonl and results.json."""

import math
import timeit

import numpy as np
import tensorflow as tf

from tf_ptb.export.saved_model.batch_runner import BatchRunner
from tf_ptb.inference.metrics import compute_bits_per_byte, compute_perplexity, compute_stream_metrics
from tf_ptb.model import LanguageModel
from tf_ptb.text.batches import sample_blocks
from tf_ptb.text.corpus import Corpus
from tf_ptb.training.evaluation.batched_loss import LossEvaluator
from tf_ptb.utils import array_ops

# Each validation sequence starts from a zero hidden state, which has little effect at this length.
_MIN_VALID_SEQUENCE_LENGTH = 2000
# A sample of this size can rank two sets of weights. The whole split can take as long as a short run's training.
_SAMPLED_TOKEN_COUNT = 30_000
# Evaluation is timed on this fraction of a split, but on at least _MIN_TIMED_TOKENS.
_TIMED_FRACTION = 0.03
_MIN_TIMED_TOKENS = 4000

type Metrics = dict[str, float]


class SplitEvaluator:
    """Computes the metrics of a corpus's splits.

    Every `loss` is in nats per token and excludes the spelling cost of out-of-vocabulary words.
    """

    def __init__(self, model: LanguageModel, corpus: Corpus, batch_size: int) -> None:
        self._model = model
        self._evaluator = LossEvaluator(model)
        self._corpus = corpus
        self._line_runner = BatchRunner(model, corpus.vocabulary.eos_id) if corpus.has_independent_lines else None
        max_sequence_count = max(len(corpus.ids["valid"]) // _MIN_VALID_SEQUENCE_LENGTH, 1)
        self._valid_batch_size = min(max_sequence_count, batch_size)

    def get_train_metrics(self, loss: float) -> Metrics:
        token_count = len(self._corpus.ids["train"])
        text_stats = self._corpus.text_stats["train"]
        total_nll = loss * token_count - text_stats.spelling_log_prob
        perplexity = compute_perplexity(array_ops, total_nll, token_count)
        return _build_metrics("train", perplexity, compute_bits_per_byte(array_ops, total_nll, text_stats.byte_count))

    def compute_valid_loss(self) -> float:
        return self._compute_loss(self._corpus.ids["valid"], self._valid_batch_size)

    def estimate_valid_loss(self) -> float:
        """Returns the loss of up to about _SAMPLED_TOKEN_COUNT tokens, spread over the validation split."""
        row_count = self._valid_batch_size
        ids = sample_blocks(self._corpus.ids["valid"], row_count, math.ceil(_SAMPLED_TOKEN_COUNT / row_count))
        return self._compute_loss(ids, row_count)

    def get_valid_metrics(self, loss: float) -> Metrics:
        return self._get_held_out_metrics("valid", loss)

    def compute_test_metrics(self) -> Metrics:
        return self._get_held_out_metrics("test", self._compute_loss(self._corpus.ids["test"], 1))

    def estimate_durations(self) -> tuple[float, float]:
        """Returns the estimated seconds to evaluate the valid split and the test split.

        Both are timed, because they correlate too weakly with the training step time to be derived from it.
        """
        valid_seconds = self._estimate_split_seconds("valid", self._valid_batch_size)
        test_seconds = self._estimate_split_seconds("test", batch_size=1)
        return valid_seconds, test_seconds

    def _compute_loss(self, ids: np.ndarray, batch_size: int) -> float:
        """Returns the mean loss of `ids`, int32 [tokens], after the first."""
        runner = self._line_runner
        if runner is None:
            return self._evaluator.compute_batched_loss(ids, batch_size)
        line_ends = np.flatnonzero(ids == self._corpus.vocabulary.eos_id) + 1
        lengths = np.diff(line_ends, prepend=0, append=len(ids)).astype(np.int32)
        log_probs = runner.score_sequences(ids, lengths, runner.create_line_start_state(), np.zeros_like(lengths))
        return -float(log_probs.numpy()[1:].mean(dtype=np.float64))

    def _get_held_out_metrics(self, split: str, loss: float) -> Metrics:
        ids, text_stats = self._corpus.get_encoded_split(split)
        log_probs, _ = self._model.decode_step(
            tf.constant([self._corpus.vocabulary.eos_id]), self._model.initial_state(1)
        )
        token_count = len(ids) - 1
        metrics = compute_stream_metrics(loss * token_count, token_count, float(log_probs[0, ids[0]]), text_stats)
        return _build_metrics(split, *metrics)

    def _estimate_split_seconds(self, split: str, batch_size: int) -> float:
        ids = self._corpus.ids[split]
        timed_ids = ids[: max(int(_TIMED_FRACTION * len(ids)), _MIN_TIMED_TOKENS)]
        # Warm up, to keep compilation out of the timing.
        self._compute_loss(timed_ids[:_MIN_TIMED_TOKENS], batch_size)
        seconds = timeit.timeit(lambda: self._compute_loss(timed_ids, batch_size), number=1)
        return seconds * len(ids) / len(timed_ids)


def _build_metrics(split: str, perplexity: float, bits_per_byte: float) -> Metrics:
    return {f"{split}_perplexity": float(perplexity), f"{split}_bits_per_byte": float(bits_per_byte)}
