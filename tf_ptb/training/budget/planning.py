"""The scaling rule that derives hyperparameters from a corpus and a compute budget.

A budget is in forward multiply-accumulates (MACs): the tokens trained on, times the MACs per token. The coefficients
are empirical; docs/presets.md gives the range in which they hold.
"""

import dataclasses
import math

import numpy as np

from tf_ptb.config import Config
from tf_ptb.model.shapes import count_macs_per_token, estimate_parameter_count

# hidden_size follows a power law of the budget, capped by a power law of the corpus size.
_REFERENCE_BUDGET_MACS = 1e12
_HIDDEN_SIZE_AT_REFERENCE_BUDGET = 320
_HIDDEN_SIZE_BUDGET_EXPONENT = 0.2
_MAX_HIDDEN_SIZE_COEFFICIENT = 30
_MAX_HIDDEN_SIZE_CORPUS_EXPONENT = 0.25
# It shrinks if the budget would then cover fewer epochs than the target.
_TARGET_MIN_EPOCHS = 3
_HIDDEN_SIZE_SHRINK_EXPONENT = 0.3
_MIN_HIDDEN_SIZE_SCALE = 0.4
# With --total_epoch overridden, this many sizes are tried, down to the given scale.
_HIDDEN_SIZE_CANDIDATE_COUNT = 9
_MIN_CANDIDATE_SCALE = 0.5
_LAYER_SIZE_MULTIPLE = 32
_HIDDEN_TO_EMBEDDING_RATIO = 3
_MIN_EMBEDDING_SIZE = 96
# With a small vocabulary the softmax is cheap, so larger layers cost fewer epochs.
_SMALL_VOCAB_SIZE = 3000
_SMALL_VOCAB_HIDDEN_SIZE_AT_REFERENCE_BUDGET = 360
_SMALL_VOCAB_MIN_EMBEDDING_SIZE = 128
_OUTPUT_GATE_MIN_EPOCHS = 8
_MAX_EPOCHS = 60

_BATCH_TOKENS_PER_SQRT_CORPUS_TOKENS = 1.8
_MIN_STEP_COUNT = 1500
_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 128

# Muon's learning rate is a coefficient over the cube root of the steps per epoch.
_LR_COEFFICIENT = 0.105
_LR_STEPS_EXPONENT = 1 / 3
_MAX_LR = 0.016
_LR_DIVISOR_EPOCH_EXPONENT = 0.25
_MAX_LR_DIVISOR = 1.5
_WEIGHT_DECAY_PER_LR = 17

# The overfit score rises from 0 at EPOCHS_WITHOUT_DROPOUT to 1 at this multiple of it, logarithmically.
EPOCHS_WITHOUT_DROPOUT = 3
_OVERFIT_LOG_BASE = 30
_PENALTY_MIN_OVERFIT_SCORE = 0.3
_DROPCONNECT_MIN_OVERFIT_SCORE = 0.45
_DROPCONNECT_PER_OVERFIT_SCORE = 1.2
_WORD_DROPOUT_PER_OVERFIT_SCORE = 0.55
_SUBWORD_DROPOUT_PER_OVERFIT_SCORE = 0.42
_SUBWORD_DROPOUT_MIN_OVERFIT_SCORE = 0.12
# Dropout is capped at a base that grows with the parameters per corpus token.
_WORD_DROPOUT_BASE_CAP = 0.2
_SUBWORD_DROPOUT_BASE_CAP = 0.1
_DROPOUT_CAP_PER_PARAMETER_RATIO = 0.014
_MAX_DROPOUT = 0.45
_EMBEDDING_KEEP_PROB = 0.93
_SMALL_CORPUS_TOKENS = 100_000
_ACTIVATION_PENALTY = 3
_EMBEDDING_PRIOR_STRENGTH = 10


@dataclasses.dataclass(frozen=True)
class Planner:
    """Fills a configuration's plan layer for one corpus. The user's overrides stay, and the plan adapts to them."""

    token_counts: np.ndarray  # [V], the frequency of each token in the training split.
    replica_count: int = 1

    @property
    def corpus_size(self) -> int:
        return int(self.token_counts.sum())

    @property
    def has_small_vocabulary(self) -> bool:
        return len(self.token_counts) <= _SMALL_VOCAB_SIZE

    def rescale_preset(self, config: Config) -> Config:
        """Spends the preset's compute budget on this corpus, in a whole number of epochs."""
        if not is_scalable(config) or self.corpus_size == config.tuned_for_tokens:
            return config
        preset = Config(model=config.model)
        budget_macs = count_macs_per_token(preset, self.token_counts) * preset.total_epoch * config.tuned_for_tokens
        config = self._plan_architecture(config, budget_macs)
        return self._plan_hyperparameters(config, max(round(budget_macs / self.count_macs_per_epoch(config)), 1))

    def plan_for_budget(self, config: Config, budget_macs: float) -> Config:
        """Chooses the architecture and hyperparameters that spend `budget_macs`."""
        if not is_scalable(config):
            return config
        config = self._plan_architecture(config, budget_macs)
        if "total_epoch" in config.overrides:
            config = self._shrink_to_budget(config, budget_macs)
        return self._plan_hyperparameters(config, budget_macs / self.count_macs_per_epoch(config))

    def count_macs_per_epoch(self, config: Config) -> float:
        return self.corpus_size * count_macs_per_token(config, self.token_counts)

    def _plan_architecture(self, config: Config, budget_macs: float) -> Config:
        reference_size = (
            _SMALL_VOCAB_HIDDEN_SIZE_AT_REFERENCE_BUDGET
            if self.has_small_vocabulary
            else _HIDDEN_SIZE_AT_REFERENCE_BUDGET
        )
        hidden_size = min(
            reference_size * (budget_macs / _REFERENCE_BUDGET_MACS) ** _HIDDEN_SIZE_BUDGET_EXPONENT,
            _MAX_HIDDEN_SIZE_COEFFICIENT * self.corpus_size**_MAX_HIDDEN_SIZE_CORPUS_EXPONENT,
        )
        epochs = budget_macs / self.count_macs_per_epoch(self._plan_layer_sizes(config, hidden_size))
        scale = np.clip((epochs / _TARGET_MIN_EPOCHS) ** _HIDDEN_SIZE_SHRINK_EXPONENT, _MIN_HIDDEN_SIZE_SCALE, 1)
        config = self._plan_layer_sizes(config, hidden_size * scale)
        return config.apply_plan(gate_outputs=bool(epochs > _OUTPUT_GATE_MIN_EPOCHS))

    def _plan_layer_sizes(self, config: Config, hidden_size: float) -> Config:
        config = config.apply_plan(hidden_size=_round_to_multiple(hidden_size, _LAYER_SIZE_MULTIPLE))
        embedding_size = _round_to_multiple(config.hidden_size / _HIDDEN_TO_EMBEDDING_RATIO, _LAYER_SIZE_MULTIPLE)
        min_embedding_size = _SMALL_VOCAB_MIN_EMBEDDING_SIZE if self.has_small_vocabulary else _MIN_EMBEDDING_SIZE
        return config.apply_plan(embedding_size=min(max(embedding_size, min_embedding_size), config.hidden_size))

    def _shrink_to_budget(self, config: Config, budget_macs: float) -> Config:
        """Returns the largest candidate model whose `total_epoch` fits the budget, or else the smallest."""
        min_size = config.hidden_size * _MIN_CANDIDATE_SCALE
        for hidden_size in np.linspace(config.hidden_size, min_size, _HIDDEN_SIZE_CANDIDATE_COUNT):
            candidate = self._plan_layer_sizes(config, hidden_size)
            if candidate.total_epoch * self.count_macs_per_epoch(candidate) <= budget_macs:
                break
        return candidate

    def _plan_hyperparameters(self, config: Config, epochs: float) -> Config:
        config = config.apply_plan(total_epoch=min(epochs, get_max_epochs(config)))
        parameter_count = estimate_parameter_count(config, len(self.token_counts))
        config = self._plan_batch_size(config, parameter_count)
        config = self._plan_regularization(config, parameter_count)
        return self._plan_muon(config) if config.optimizer == "muon" else config

    def _plan_batch_size(self, config: Config, parameter_count: int) -> Config:
        """Grows the batch with the corpus, but leaves at least _MIN_STEP_COUNT steps where possible."""
        batch_tokens = min(
            _BATCH_TOKENS_PER_SQRT_CORPUS_TOKENS * math.sqrt(self.corpus_size),
            self.corpus_size * config.total_epoch / _MIN_STEP_COUNT,
        )
        # The optimizer updates every parameter at each step, so a sparsely used model needs a larger batch.
        min_batch_size = _MIN_BATCH_SIZE * max(parameter_count / count_macs_per_token(config, self.token_counts), 1)
        max_batch_size = min(_MAX_BATCH_SIZE, self.corpus_size // (config.num_steps + 1))
        batch_size = min(max(batch_tokens / config.num_steps, min_batch_size), max_batch_size)
        return config.apply_plan(batch_size=_round_to_multiple(batch_size, self.replica_count))

    def _plan_regularization(self, config: Config, parameter_count: int) -> Config:
        """Regularizes more as the epochs grow. Word models and small corpora overfit soonest."""
        overfit_score = float(np.clip(math.log(config.total_epoch / EPOCHS_WITHOUT_DROPOUT, _OVERFIT_LOG_BASE), 0, 1))
        is_word_model = not config.uses_subwords
        if is_word_model:
            dropout = _WORD_DROPOUT_PER_OVERFIT_SCORE * overfit_score
        else:
            dropout = _SUBWORD_DROPOUT_PER_OVERFIT_SCORE * max(overfit_score - _SUBWORD_DROPOUT_MIN_OVERFIT_SCORE, 0)
        base_cap = _WORD_DROPOUT_BASE_CAP if is_word_model else _SUBWORD_DROPOUT_BASE_CAP
        # A model with few parameters per token cannot memorize the corpus in any number of epochs.
        dropout_cap = base_cap + _DROPOUT_CAP_PER_PARAMETER_RATIO * parameter_count / self.corpus_size
        dropout = min(dropout, dropout_cap, _MAX_DROPOUT)
        dropconnect = _DROPCONNECT_PER_OVERFIT_SCORE * max(overfit_score - _DROPCONNECT_MIN_OVERFIT_SCORE, 0)

        uses_penalties = overfit_score > _PENALTY_MIN_OVERFIT_SCORE
        uses_embedding_dropout = uses_penalties and (is_word_model or self.corpus_size < _SMALL_CORPUS_TOKENS)
        # The L2 penalty is a prior on the embeddings, so it is divided among the corpus's tokens.
        embedding_penalty = float(f"{_EMBEDDING_PRIOR_STRENGTH / self.corpus_size:.2g}")
        return config.apply_plan(
            keep_prob=round(1 - dropout, 2),
            keep_recurrent=round(1 - dropconnect, 2),
            lock_dropout=is_word_model and dropconnect > 0,
            keep_words=_EMBEDDING_KEEP_PROB if uses_embedding_dropout else 1,
            activation_penalty=_ACTIVATION_PENALTY if uses_penalties else 0,
            embedding_penalty=embedding_penalty if uses_penalties and is_word_model else 0,
        )

    def _plan_muon(self, config: Config) -> Config:
        """Lowers `learning_rate` and `weight_decay` for more steps per epoch, and for more epochs."""
        steps_per_epoch = self.corpus_size * min(config.total_epoch, 1) / (config.batch_size * config.num_steps)
        epoch_ratio = max(config.total_epoch / EPOCHS_WITHOUT_DROPOUT, 1)
        lr_divisor = min(epoch_ratio**_LR_DIVISOR_EPOCH_EXPONENT, _MAX_LR_DIVISOR)
        learning_rate = min(_LR_COEFFICIENT / steps_per_epoch**_LR_STEPS_EXPONENT / lr_divisor, _MAX_LR)
        config = config.apply_plan(learning_rate=round(learning_rate, 4))
        return config.apply_plan(weight_decay=round(_WEIGHT_DECAY_PER_LR * config.learning_rate, 3))


def is_scalable(config: Config) -> bool:
    """Returns whether the planner may set fields other than `total_epoch`: not for 2014 presets or `init_from`."""
    return bool(config.tuned_for_tokens) and not config.init_from


def can_extend_epochs(config: Config) -> bool:
    """Returns whether the run may exceed its preset's epochs. A staircase schedule may not."""
    return is_scalable(config) and config.schedule == "linear"


def get_max_epochs(config: Config) -> float:
    preset_epochs = Config(model=config.model).total_epoch if is_scalable(config) else config.total_epoch
    return max(preset_epochs, _MAX_EPOCHS) if can_extend_epochs(config) else preset_epochs


def _round_to_multiple(value: float, unit: int) -> int:
    """Returns the positive multiple of `unit` that is nearest to `value`."""
    return unit * max(round(value / unit), 1)
