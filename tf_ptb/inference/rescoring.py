"""N-best rescoring: ranks hypotheses by recognizer score + lm_weight × log-probability + word_bonus × word count."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from rapidfuzz.distance import Levenshtein

from tf_ptb.inference.trained_model import TrainedModel
from tf_ptb.text.io.nbest import NBestList
from tf_ptb.text.normalization import LINE_PIPELINES

# Recognizers' scores have no common scale, so the candidates span six orders of magnitude.
_LM_WEIGHT_CANDIDATES = np.geomspace(1e-3, 1e3, 61)
# A word bonus corrects a bias for length, so its candidates are in nats, like a word's cost, times the weight.
_BONUS_NATS_CANDIDATES = sorted(range(-12, 13), key=abs)
_SENTENCE_MARKER_REGEX = re.compile(r"^\s*<s>|(</s>|<eos>)\s*$")


class Weights(NamedTuple):
    lm_weight: float
    word_bonus: float


class ScoredLists(NamedTuple):
    """N lists with H hypotheses in all."""

    list_sizes: np.ndarray  # [N]
    reference_lengths: np.ndarray  # [N], in words; 0 without a reference.
    recognizer_scores: np.ndarray  # [H]
    log_probs: np.ndarray  # [H]
    word_counts: np.ndarray  # [H]
    error_counts: np.ndarray  # [H]: the word edit distance from the reference; 0 without one.

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def compute_totals(self, weights: Weights) -> np.ndarray:
        return self.recognizer_scores + weights.lm_weight * self.log_probs + weights.word_bonus * self.word_counts

    def find_best(self, values: np.ndarray) -> np.ndarray:
        """Returns the index into `values`, [H], of each list's first maximum, [N]."""
        starts = self.list_sizes.cumsum() - self.list_sizes
        best_indices = np.flatnonzero(values == np.maximum.reduceat(values, starts).repeat(self.list_sizes))
        return best_indices[np.searchsorted(best_indices, starts)]

    def count_errors(self, values: np.ndarray) -> int:
        """Returns the word errors of the hypotheses with the highest `values`, [H]."""
        return int(self.error_counts[self.find_best(values)].sum())

    def count_error_totals(self, weights: Weights) -> collections.Counter[str]:
        """Returns the reference words, and the word errors of the first pass, of `weights` and of the oracle."""
        return collections.Counter(
            words=int(self.reference_lengths.sum()),
            before=self.count_errors(self.recognizer_scores),
            after=self.count_errors(self.compute_totals(weights)),
            oracle=self.count_errors(-self.error_counts),
        )


def score_lists(model: TrainedModel, nbest_lists: Sequence[NBestList]) -> ScoredLists:
    """Words are counted and compared after the model's text normalization."""
    normalization = LINE_PIPELINES[model.config.text_normalization]

    def split_words(text: str) -> list[str]:
        return normalization.apply_steps(_SENTENCE_MARKER_REGEX.sub("", text) + "\n").split()

    reference_lengths = []
    word_counts = []
    error_counts = []
    for nbest_list in nbest_lists:
        reference = split_words(nbest_list.reference or "")
        reference_lengths.append(len(reference))
        for words in map(split_words, nbest_list.texts):
            word_counts.append(len(words))
            error_counts.append(Levenshtein.distance(words, reference) if nbest_list.reference is not None else 0)
    # Some recognizers start each hypothesis with a space.
    scores = model.score([" ".join(text.split()) for nbest_list in nbest_lists for text in nbest_list.texts])
    return ScoredLists(
        np.array([len(nbest_list.texts) for nbest_list in nbest_lists]),
        np.array(reference_lengths),
        np.array([score for nbest_list in nbest_lists for score in nbest_list.scores]),
        np.array([score.log_prob for score in scores]),
        np.array(word_counts),
        np.array(error_counts),
    )


def tune_weights(lists: ScoredLists) -> Weights:
    """Returns the weights with the fewest word errors. Ties go to the smallest, so to zero if nothing helps."""
    candidates = [Weights(0.0, 0.0)]
    for lm_weight in _LM_WEIGHT_CANDIDATES:
        # The rounding lets the printed values reproduce the result.
        candidates += [
            Weights(float(f"{lm_weight:.2g}"), float(f"{lm_weight * nats:.2g}")) for nats in _BONUS_NATS_CANDIDATES
        ]
    return min(candidates, key=lambda weights: lists.count_errors(lists.compute_totals(weights)))
