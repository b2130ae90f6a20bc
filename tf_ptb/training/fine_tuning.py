"""Chooses the learning rate and batch size of a fine-tuning run from its corpus."""

import numpy as np

from tf_ptb.config import Config

# The fraction of the source's learning rate per nat of `estimate_domain_shift`.
_SGD_LR_SCALE_PER_NAT = 0.5
_ADAPTIVE_LR_SCALE_PER_NAT = 0.3
_MIN_LR_SCALE = 0.03
_MIN_STEPS_PER_EPOCH = 20


def estimate_domain_shift(token_counts: np.ndarray) -> float:
    """Returns the KL divergence, in nats, of the new corpus's unigram distribution from the source's.

    `token_counts`, [V], counts the new corpus in the source's vocabulary. That is sorted by the source's counts, so
    Zipf's law approximates them. The source's own text gives about 0.1, other prose 0.5 to 1, and source code over 2.
    """
    zipf_weights = 1 / np.arange(1, len(token_counts) + 1)
    is_present = token_counts > 0
    source_probabilities = zipf_weights[is_present] / zipf_weights.sum()
    probabilities = token_counts[is_present] / token_counts.sum()
    return float(probabilities @ np.log(probabilities / source_probabilities))


def apply_fine_tuning_defaults(config: Config, token_counts: np.ndarray, replica_count: int) -> Config:
    """Scales the inherited learning rate with the domain shift, and shrinks the batch of a small corpus."""
    scale_per_nat = _SGD_LR_SCALE_PER_NAT if config.optimizer == "sgd" else _ADAPTIVE_LR_SCALE_PER_NAT
    lr_scale = np.clip(scale_per_nat * estimate_domain_shift(token_counts), _MIN_LR_SCALE, 1)
    max_batch_size = int(token_counts.sum()) / config.num_steps / _MIN_STEPS_PER_EPOCH
    rows_per_replica = max(round(min(config.batch_size, max_batch_size) / replica_count), 1)
    learning_rate = min(float(f"{lr_scale * config.learning_rate:.2g}"), config.learning_rate)
    return config.apply_corpus_defaults(learning_rate=learning_rate, batch_size=replica_count * rows_per_replica)
