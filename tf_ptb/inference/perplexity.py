"""Evaluates a text as one stream or, for a model of independent lines, line by line."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tf_ptb.errors import UsageError
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.metrics import compute_stream_metrics
from tf_ptb.inference.prefix_tree import run_sequence, run_sequences
from tf_ptb.text.io import reading
from tf_ptb.text.tokenizers.base import NORMALIZATION, count_token_bytes
from tf_ptb.text.vocabulary import EncodedText, TextStats

# Takes the next ids of the stream, int32 [T + 1], of which the first was the previous call's last, and returns the
# total negative log-likelihood of the other T.
type StreamScorer = Callable[[np.ndarray], float]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    perplexity: float  # Includes the spelling of out-of-vocabulary words.
    tokens: int  # The number scored: all but the first.
    unknown: int  # How many of those were scored as <unk>.
    bits_per_byte: float  # Of the whole text, including its first token.
    spelling_log_prob: float  # Of the out-of-vocabulary words among `tokens`.
    adapted: bool = False  # Adapted metrics are not comparable with static ones.


def encode_lines(bundle: ModelBundle, lines: Iterable[str]) -> Iterator[EncodedText]:
    """Yields the token ids and text statistics of `lines`, one block at a time."""
    for block in reading.group_into_blocks(reading.trim_blank_ends(lines)):
        text = bundle.joiner.line_folding.apply_steps(NORMALIZATION.apply_steps("\n".join([*block, ""])))
        bundle.mismatch_detector.check_lines(text.split("\n")[:-1])
        tokens = bundle.tokenizer.tokenize(text)
        ids, spelling_log_probs = bundle.vocabulary.tokens_to_ids(tokens)
        byte_count = min(len(text.encode()), count_token_bytes(tokens))
        stats = TextStats(byte_count, float(spelling_log_probs.sum(dtype=np.float64)), float(spelling_log_probs[0]))
        yield EncodedText(np.array(ids, np.int32), stats)


def evaluate_stream(
    bundle: ModelBundle,
    blocks: Iterable[EncodedText],
    name: str = "The text",
    adaptive_scorer: StreamScorer | None = None,
    window_length: int = 1,
) -> Evaluation:
    """Evaluates consecutive `blocks` of one text, which errors call `name`.

    An `adaptive_scorer` replaces the static model. Each of its calls but the last gets a multiple of `window_length`.
    """
    create_scorer = _create_line_scorer if bundle.has_independent_lines else _create_static_scorer
    compute_nll = adaptive_scorer or create_scorer(bundle)
    total_nll = 0.0
    id_count = 0
    unknown_count = 0
    first_id = 0
    block_stats: list[TextStats] = []
    pending_ids = np.zeros(0, np.int32)
    for ids, stats in blocks:
        if not block_stats:
            first_id = int(ids[0])
        block_stats.append(stats)
        id_count += len(ids)
        unknown_count += int(np.count_nonzero(ids == bundle.vocabulary.unk_id))
        pending_ids = np.concatenate([pending_ids, ids])
        target_count = (len(pending_ids) - 1) // window_length * window_length
        total_nll += compute_nll(pending_ids[: target_count + 1])
        pending_ids = pending_ids[target_count:]
    if id_count < 2:
        raise UsageError(f"{name} is empty: perplexity needs at least one word.")
    total_nll += compute_nll(pending_ids)

    stats = TextStats(
        byte_count=sum(stats.byte_count for stats in block_stats),
        spelling_log_prob=sum(stats.spelling_log_prob for stats in block_stats),
        first_spelling_log_prob=block_stats[0].first_spelling_log_prob,
    )
    first_ids = [bundle.vocabulary.eos_id, first_id]
    first_log_prob = run_sequence(bundle.session, first_ids, bundle.zero_state, return_log_probs=True).log_probs[0]
    perplexity, bits_per_byte = compute_stream_metrics(total_nll, id_count - 1, float(first_log_prob), stats)
    return Evaluation(
        perplexity=perplexity,
        tokens=id_count - 1,
        unknown=unknown_count - (first_id == bundle.vocabulary.unk_id),
        bits_per_byte=bits_per_byte,
        spelling_log_prob=stats.spelling_log_prob - stats.first_spelling_log_prob,
        adapted=adaptive_scorer is not None,
    )


def _create_static_scorer(bundle: ModelBundle) -> StreamScorer:
    state = bundle.zero_state

    def compute_nll(ids: np.ndarray) -> float:
        nonlocal state
        log_probs, state = run_sequence(bundle.session, ids, state, return_log_probs=True)
        return -float(log_probs.sum(dtype=np.float64))

    return compute_nll


def _create_line_scorer(bundle: ModelBundle) -> StreamScorer:
    """Returns a scorer that starts each line from a zero state. Each call must end at the end of a line."""
    eos_id = bundle.vocabulary.eos_id

    def compute_nll(ids: np.ndarray) -> float:
        # The text's first token is not scored here, but it follows <eos> like the start of any other line.
        unscored_count = int(ids[0] != eos_id)
        ids = np.concatenate([np.full(unscored_count, eos_id), ids])
        line_starts = np.flatnonzero(ids == eos_id).tolist()
        lines = [ids[start : end + 1].tolist() for start, end in itertools.pairwise(line_starts)]
        outputs = run_sequences(bundle.session, lines, bundle.zero_state, [0] * len(lines), True, False)
        return -float(outputs.log_probs[unscored_count:].sum(dtype=np.float64))

    return compute_nll
