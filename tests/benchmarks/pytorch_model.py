"""The models and optimizers of the presets, in PyTorch."""

import functools
import math

import torch
from torch import nn
from torch.nn import functional

_TIED_EMBEDDING_SCALE = 4
_WEIGHT_AVERAGE_RATE = 0.01

_MUON_PARAMETER_PREFIXES = ("rnn.weight", "projection", "gate")
_MUON_MOMENTUM = 0.85
_MUON_BLOCK_SIZE = 64
_MUON_UPDATE_SCALE = 0.4
_MUON_EPSILON = 1e-7
_NEWTON_SCHULZ_STEPS = 3
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class _Cifg(nn.GRU):
    """CIFG layers on PyTorch's fused LSTM kernel. The base class only provides weights for three gates."""

    def forward(self, inputs, state=None):
        if state is None:
            state = (inputs.new_zeros(self.num_layers, inputs.shape[1], self.hidden_size),) * 2
        weights = [torch.cat([-weight[: self.hidden_size], weight]) for weight in self.parameters()]
        outputs, *state = torch.lstm(
            inputs, state, weights, self.bias, self.num_layers, self.dropout, self.training, False, False
        )
        return outputs, tuple(state)


_RNN_CLASSES = {"lstm": nn.LSTM, "cifg": _Cifg, "gru": nn.GRU, "rnn": nn.RNN}


class LanguageModel(nn.Module):
    """The architecture and regularization of `workload.config`. Inputs are time-major."""

    def __init__(self, workload):
        super().__init__()
        config = workload.config
        self.config = config
        self.cluster_ranges = workload.cluster_ranges
        self.penalty = 0.0  # The regularization loss of the last forward pass.
        hidden_size = config.hidden_size
        embedding_size = config.effective_embedding_size
        vocab_size = len(workload.tokens)
        tail_count = len(self.cluster_ranges) - 1

        self.embedding = nn.Embedding(vocab_size, embedding_size)
        interlayer_dropout = 1 - config.keep_prob if config.num_layers > 1 else 0.0
        self.rnn = _RNN_CLASSES[config.cell](embedding_size, hidden_size, config.num_layers, dropout=interlayer_dropout)
        self.gate = nn.Linear(embedding_size, hidden_size, bias=False) if config.gate_outputs else None
        if embedding_size == hidden_size:
            self.projection = nn.Identity()
        else:
            self.projection = nn.Linear(hidden_size, embedding_size, bias=False)
        if config.tie_weights:
            self.output_weight = self.embedding.weight
        else:
            self.output_weight = nn.Parameter(torch.empty(vocab_size, embedding_size))
        self.output_bias = nn.Parameter(torch.empty(vocab_size))
        self.cluster_logits = nn.Linear(embedding_size, tail_count) if tail_count else None
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -config.init_scale, config.init_scale)

    def forward(self, ids, state=None):
        """Returns the features [T, B, E] and the next state for `ids` [T, B]."""
        config = self.config
        embeddings = self.embedding(ids)
        if config.tie_weights:
            embeddings = _TIED_EMBEDDING_SCALE * embeddings
        if self.training and config.keep_words < 1:
            word_mask = functional.dropout(torch.ones(len(self.output_bias), 1), 1 - config.keep_words)
            embeddings = embeddings * word_mask[ids]
        dropconnect_weights = {}
        if self.training and config.keep_recurrent < 1:
            dropconnect_weights["weight_hh_l0"] = functional.dropout(self.rnn.weight_hh_l0, 1 - config.keep_recurrent)
        embeddings = self._apply_dropout(embeddings)
        if dropconnect_weights:
            features, state = torch.func.functional_call(self.rnn, dropconnect_weights, (embeddings, state))
        else:
            features, state = self.rnn(embeddings, state)
        features = self._apply_dropout(features)
        if self.training and config.activation_penalty:
            self.penalty = config.activation_penalty * features.square().mean()
            if config.embedding_penalty:
                self.penalty = self.penalty + config.embedding_penalty * self.output_weight.square().sum()
        if self.gate is not None:
            features = features * 2 * self.gate(embeddings).sigmoid()
        return self.projection(features), state

    def compute_losses(self, features, targets, head_loss_function=None, tail_loss_function=None):
        """Returns the cross-entropy [N] of `targets` [N], given `features` [N, E]."""
        head_loss_function = head_loss_function or _compute_cross_entropy
        tail_loss_function = tail_loss_function or _compute_cross_entropy
        head_weights, *tail_weights = self._get_softmax_weights()
        head_range, *tail_ranges = self.cluster_ranges
        head_targets = targets
        for tail_index, tail_range in enumerate(tail_ranges):
            head_targets = torch.where(targets >= tail_range.start, len(head_range) + tail_index, head_targets)
        losses = head_loss_function(features, *head_weights, head_targets)
        for tail_index, (tail_range, weights) in enumerate(zip(tail_ranges, tail_weights, strict=True)):
            (rows,) = torch.where(head_targets == len(head_range) + tail_index)
            tail_losses = tail_loss_function(features[rows], *weights, targets[rows] - tail_range.start)
            losses = losses.index_add(0, rows, tail_losses)
        return losses

    def compile_loss_function(self, dynamic=False):
        """Returns `compute_losses` with compiled cross-entropies. `dynamic` applies to the head's shapes."""
        return functools.partial(
            self.compute_losses,
            head_loss_function=torch.compile(_compute_cross_entropy, dynamic=dynamic),
            tail_loss_function=torch.compile(_compute_tail_cross_entropy, dynamic=True),
        )

    def compute_probabilities(self, features):
        """Returns the next-token distribution [1, V] for `features` [1, E]."""
        head, *tails = (functional.linear(features, *weights).softmax(-1) for weights in self._get_softmax_weights())
        if not tails:
            return head
        head_size = len(self.cluster_ranges[0])
        scaled_tails = [head[:, head_size + tail_index] * tail for tail_index, tail in enumerate(tails)]
        return torch.cat([head[:, :head_size], *scaled_tails], 1)

    def _get_softmax_weights(self):
        """Returns (weight, bias) for the head, which includes the cluster logits, and for each tail."""
        if self.cluster_logits is None:
            return [(self.output_weight, self.output_bias)]
        sizes = list(map(len, self.cluster_ranges))
        (weight, bias), *tails = zip(self.output_weight.split(sizes), self.output_bias.split(sizes), strict=True)
        head = (torch.cat([weight, self.cluster_logits.weight]), torch.cat([bias, self.cluster_logits.bias]))
        return [head, *tails]

    def _apply_dropout(self, values):
        if not self.training or self.config.keep_prob == 1:
            return values
        if self.config.lock_dropout:
            return values * functional.dropout(torch.ones_like(values[:1]), 1 - self.config.keep_prob)
        return functional.dropout(values, 1 - self.config.keep_prob)


def _compute_cross_entropy(features, weight, bias, targets):
    return functional.cross_entropy(functional.linear(features, weight, bias), targets, reduction="none")


def _compute_tail_cross_entropy(features, weight, bias, targets):
    """Gives the tails a separate torch.compile cache, so that the head keeps its static-shape code."""
    return _compute_cross_entropy(features, weight, bias, targets)


def create_optimizer_step(model, config, dtype, use_compile):
    """Returns a function that applies fused SGD or AdamW, with Muon and weight averaging if `config` enables them."""
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), config.learning_rate, fused=True).step
    momentum_buffers = {}
    if config.optimizer == "muon":
        for name, parameter in model.named_parameters():
            if name.startswith(_MUON_PARAMETER_PREFIXES):
                momentum_buffers[parameter] = torch.zeros_like(parameter)
    parameters = list(model.parameters())
    adamw_parameters = [parameter for parameter in parameters if parameter not in momentum_buffers]
    learning_rate = config.learning_rate
    weight_decay = config.weight_decay
    betas = (config.beta_1, config.beta_2)
    adamw = torch.optim.AdamW(adamw_parameters, learning_rate, betas, weight_decay=weight_decay, fused=True)
    weight_averages = [parameter.detach().clone() for parameter in parameters]
    apply_muon_update = torch.compile(_apply_muon_update, dynamic=False) if use_compile else _apply_muon_update

    @torch.no_grad()
    def apply_gradients():
        adamw.step()
        for parameter, momentum in momentum_buffers.items():
            apply_muon_update(parameter, momentum, parameter.grad, learning_rate, weight_decay, dtype)
        if config.average_weights:
            torch._foreach_lerp_(weight_averages, parameters, _WEIGHT_AVERAGE_RATE)

    return apply_gradients


def _apply_muon_update(weight, momentum, gradient, learning_rate, weight_decay, dtype):
    """Applies Muon as tf_ptb does, with Newton-Schulz iterations on the Gram matrix of each block of inputs.

    PyTorch's built-in Muon is slower, because it orthogonalizes the whole matrix.
    """
    momentum.mul_(_MUON_MOMENTUM).add_(gradient)
    nesterov_update = gradient.add(momentum, alpha=_MUON_MOMENTUM).to(dtype)
    output_size, input_size = weight.shape
    block_count = math.ceil(input_size / _MUON_BLOCK_SIZE)
    if padding := -input_size % block_count:
        nesterov_update = functional.pad(nesterov_update, (0, padding))
    blocks = nesterov_update.view(output_size, block_count, -1).transpose(0, 1)
    gram = (blocks.mT @ blocks).float()
    identity = torch.eye(blocks.shape[2])
    norm = (gram * identity).sum((1, 2), keepdim=True).sqrt() + _MUON_EPSILON
    gram = gram / norm**2
    transform = identity / norm
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        polynomial = a * identity + b * gram + c * gram @ gram
        gram = polynomial @ gram @ polynomial
        transform = polynomial @ transform
    direction = (blocks @ transform.to(dtype)).transpose(0, 1).reshape(output_size, -1)[:, :input_size]
    step_size = learning_rate * _MUON_UPDATE_SCALE * math.sqrt(len(weight))
    weight.mul_(1 - learning_rate * weight_decay).add_(direction, alpha=-step_size)
