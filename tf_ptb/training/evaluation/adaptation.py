"""The scorer behind `evaluate --adapt`: dynamic evaluation, interpolated with a neural cache."""

import numpy as np

from tf_ptb.inference.perplexity import StreamScorer
from tf_ptb.model import LanguageModel
from tf_ptb.training.evaluation.dynamic_evaluation import BPTT_LENGTH, DynamicEvaluator
from tf_ptb.training.evaluation.neural_cache import NeuralCache

CHUNK_LENGTH = 25 * BPTT_LENGTH


def create_adaptive_scorer(model: LanguageModel) -> StreamScorer:
    """Returns a scorer for one text. Each call but the last must score a multiple of CHUNK_LENGTH tokens."""
    evaluator = DynamicEvaluator(model)
    cache = NeuralCache(model.architecture.hidden_size)
    state = model.initial_state(1)

    def compute_nll(ids: np.ndarray) -> float:
        nonlocal state
        total_nll = 0.0
        for start in range(0, len(ids) - 1, CHUNK_LENGTH):
            chunk = ids[start : start + CHUNK_LENGTH + 1]
            features, log_probs, state = evaluator.score_tokens(chunk[:-1], chunk[1:], state)
            total_nll -= float(np.sum(cache.rescore_tokens(features, chunk[1:], log_probs), dtype=np.float64))
        return total_nll

    return compute_nll
