"""Rejects a model that exceeds the memory limit, before allocating it. All estimates are lower bounds."""

from tf_ptb.config import Architecture, Config
from tf_ptb.errors import UsageError
from tf_ptb.model import shapes
from tf_ptb.model.kernels.cells import CELLS
from tf_ptb.utils.memory_limit import require_memory

_FLOAT32_BYTES = 4

# The float32 copies of each parameter that are in memory at the same time.
# Training: the weights, their gradients, the best weights so far, a copy being saved, and the optimizer's moments.
_TRAINING_COPIES_BY_OPTIMIZER = {"sgd": 4, "muon": 5, "adamw": 6}
# Loading: the weights, and the copy that is read from model.keras.
_LOADING_COPIES = 2
# Dynamic evaluation: the weights, the adapted copy, its gradients and their mean squares.
_ADAPTATION_COPIES = 4

# The softmax loss indexes the flattened logits with int32.
_MAX_LOGIT_COUNT = 2_000_000_000

TRAINING_HINT = "Lower --hidden_size, --num_layers, --vocab_size, --batch_size or --num_steps."


def require_memory_to_train(config: Config, vocab_size: int) -> None:
    """Raises UsageError if training exceeds the memory limit, or one batch has too many logits."""
    tokens_per_batch = config.batch_size * config.num_steps
    cluster_sizes = [len(id_range) for id_range in shapes.get_cluster_ranges(config, vocab_size)]
    logit_count = tokens_per_batch * max(cluster_sizes)
    if logit_count > _MAX_LOGIT_COUNT:
        raise UsageError(
            f"--batch_size × --num_steps × softmax size = {config.batch_size:,} × {config.num_steps:,} × "
            f"{max(cluster_sizes):,} = {logit_count:,} exceeds the limit of {_MAX_LOGIT_COUNT:,} logits. "
            "Lower --batch_size, --num_steps or --vocab_size."
        )

    copy_count = _TRAINING_COPIES_BY_OPTIMIZER[config.optimizer]
    if config.average_weights:
        copy_count += 1
    weight_bytes = _estimate_weight_bytes(config, vocab_size, copy_count)

    # For each token, the backward pass needs the head's logits and both x·U and h·W of every layer.
    gate_unit_count = config.num_layers * CELLS[config.cell].gates * config.hidden_size
    activations_per_token = cluster_sizes[0] + 2 * gate_unit_count
    activation_bytes = _FLOAT32_BYTES * tokens_per_batch * activations_per_token
    require_memory(weight_bytes + activation_bytes, TRAINING_HINT)


def require_memory_to_load(config: Config, vocab_size: int) -> None:
    """Raises UsageError if loading the model exceeds the memory limit."""
    weight_bytes = _estimate_weight_bytes(config, vocab_size, _LOADING_COPIES)
    state_bytes = _FLOAT32_BYTES * config.batch_size * config.num_layers * config.hidden_size
    require_memory(weight_bytes + state_bytes, "Check the run's config.json, or use a machine with more memory.")


def require_memory_to_adapt(architecture: Architecture, vocab_size: int) -> None:
    """Raises UsageError if dynamic evaluation exceeds the memory limit."""
    weight_bytes = _estimate_weight_bytes(architecture, vocab_size, _ADAPTATION_COPIES)
    require_memory(weight_bytes, "Omit --adapt.")


def _estimate_weight_bytes(architecture: Architecture, vocab_size: int, copy_count: int) -> int:
    return copy_count * _FLOAT32_BYTES * shapes.estimate_parameter_count(architecture, vocab_size)
