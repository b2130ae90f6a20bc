"""Tuned PyTorch. Each task has several candidate configurations, and the benchmark reports the fastest.

Each task function returns the number of words that it processed.
"""

import functools
import itertools

import torch
from torch import nn

from tests.benchmarks.pytorch_model import LanguageModel, create_optimizer_step
from tests.benchmarks.rows import SAMPLED_WORD_COUNT, TOP_K

_TOKENS_PER_CHUNK = 500
_PADDING_ID = -1


def create_candidates(workload):
    torch.set_flush_denormal(True)
    model = LanguageModel(workload)
    if workload.task == "train":
        return _create_training_candidates(model, workload)
    model.eval()
    token_to_id = {token: token_id for token_id, token in enumerate(workload.tokens)}
    lines = workload.get_input_lines()
    loss_functions = {
        "eager": model.compute_losses,
        "compiled": model.compile_loss_function(dynamic=workload.task == "score"),
    }
    if workload.task == "perplexity":
        return {
            mode: functools.partial(evaluate_stream, model, loss_function, token_to_id, lines)
            for mode, loss_function in loss_functions.items()
        }
    if workload.task == "score":
        return {
            f"{mode}, {batch_size} lines": functools.partial(
                score_batches, model, loss_functions[mode], token_to_id, lines, batch_size
            )
            for mode, batch_size in [("eager", 32), ("compiled", 32), ("compiled", 256)]
        }
    run_task = {"sample": sample_words, "line": score_single_lines, "predict": predict_next_words}[workload.task]
    return {
        f"oneDNN {use_onednn}": functools.partial(run_inference_task, use_onednn, run_task, model, token_to_id, lines)
        for use_onednn in (True, False)
    }


def _create_training_candidates(model, workload):
    # Without AVX-512, oneDNN has no bfloat16 LSTM.
    allow_bfloat16 = workload.config.precision != "float32" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    dtype_names = ["bfloat16", "float32"] if allow_bfloat16 else ["float32"]
    candidates = {}
    for dtype_name, use_compile in itertools.product(dtype_names, [True, False]):
        name = f"{dtype_name} compiled" if use_compile else dtype_name
        candidates[name] = create_train_step(model, workload, dtype_name, use_compile)
    return candidates


def create_train_step(model, workload, dtype_name, use_compile):
    """Returns a function that trains on the next BPTT window, and carries the hidden state between calls."""
    config = workload.config
    token_count = len(workload.train_ids) // config.batch_size * config.batch_size
    ids = torch.tensor(workload.train_ids[:token_count], dtype=torch.long)
    time_major_ids = ids.view(config.batch_size, -1).t().contiguous()
    window_starts = itertools.cycle(range(0, len(time_major_ids) - config.num_steps, config.num_steps))
    apply_gradients = create_optimizer_step(model, config, getattr(torch, dtype_name), use_compile)
    loss_function = model.compile_loss_function() if use_compile else model.compute_losses
    state = None

    def train_step():
        nonlocal state
        start = next(window_starts)
        window = time_major_ids[start : start + config.num_steps + 1]
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype_name == "bfloat16"):
            features, state = model(window[:-1], state)
            loss = loss_function(features.flatten(0, 1), window[1:].flatten()).sum() / config.batch_size
            loss = loss + config.num_steps * model.penalty
        state = tuple(tensor.detach() for tensor in state) if isinstance(state, tuple) else state.detach()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm, foreach=True)
        apply_gradients()
        return config.batch_size * config.num_steps

    return train_step


def encode_line(token_to_id, line):
    return torch.tensor([token_to_id[word] for word in ["<eos>", *line.split(), "<eos>"]])


@torch.inference_mode()
def evaluate_stream(model, loss_function, token_to_id, lines):
    stream = torch.tensor([token_to_id[word] for line in lines for word in [*line.split(), "<eos>"]])
    state = None
    total_nll = 0.0
    for inputs, targets in zip(stream[:-1].split(_TOKENS_PER_CHUNK), stream[1:].split(_TOKENS_PER_CHUNK), strict=True):
        features, state = model(inputs[:, None], state)
        total_nll += loss_function(features[:, 0], targets).sum().item()
    return len(stream) - 1


@torch.inference_mode()
def score_batches(model, loss_function, token_to_id, lines, batch_size):
    sequences = sorted((encode_line(token_to_id, line) for line in lines), key=len)
    log_probs = []
    for start in range(0, len(sequences), batch_size):
        batch = nn.utils.rnn.pad_sequence(sequences[start : start + batch_size], padding_value=_PADDING_ID)
        features, _ = model(batch[:-1].clamp(min=0))
        targets = batch[1:]
        mask = targets != _PADDING_ID
        chunks = zip(features[mask].split(_TOKENS_PER_CHUNK), targets[mask].split(_TOKENS_PER_CHUNK), strict=True)
        losses = torch.cat([loss_function(*chunk) for chunk in chunks])
        log_probs += (-torch.zeros(mask.shape).masked_scatter(mask, losses).sum(0)).tolist()
    return sum(len(sequence) - 1 for sequence in sequences)


@torch.inference_mode()
def run_inference_task(use_onednn, run_task, *arguments):
    torch.backends.mkldnn.enabled = use_onednn
    return run_task(*arguments)


def score_single_lines(model, token_to_id, lines):
    sequences = [encode_line(token_to_id, line) for line in lines]
    for ids in sequences:
        features, _ = model(ids[:-1, None])
        model.compute_losses(features[:, 0], ids[1:]).sum().item()
    return sum(len(ids) - 1 for ids in sequences)


def predict_next_words(model, token_to_id, lines):
    prompts = [encode_line(token_to_id, line)[:-1] for line in lines]
    for ids in prompts:
        features, _ = model(ids[:, None])
        model.compute_probabilities(features[-1]).topk(TOP_K)
    return sum(len(ids) for ids in prompts)


def sample_words(model, _token_to_id, _lines):
    last_id = torch.zeros(1, 1, dtype=torch.long)
    state = None
    for _ in range(SAMPLED_WORD_COUNT):
        features, state = model(last_id, state)
        last_id = torch.multinomial(model.compute_probabilities(features[0]), 1)
    return SAMPLED_WORD_COUNT
