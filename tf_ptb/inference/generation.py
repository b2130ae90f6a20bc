"""Next-token prediction, sampling and beam search. decoding.py has the arithmetic, and this module the loops."""

import bisect
import dataclasses
import math
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_ptb.config import Decoding
from tf_ptb.errors import UsageError
from tf_ptb.inference import decoding
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.prefix_tree import run_sequence
from tf_ptb.inference.scoring import State
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.utils import array_ops

# With a stop sequence, the texts are checked after this many tokens, and then each time that they grow by half.
_FIRST_STOP_CHECK_TOKENS = 8
# The end of a prompt takes one graph call, and what precedes it is prefilled separately.
_MAX_WINDOW_TOKENS = 256
_STEPS_PER_RANDOM_BLOCK = 64


class Prediction(NamedTuple):
    token: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Continuation:
    text: str  # Without the prompt.
    tokens: list[str]
    log_prob: float  # Of the tokens, under the unmodified model: without temperature or truncation.


class _Prompt(NamedTuple):
    """A prompt after prefill and token healing."""

    ids: list[int]  # Its last tokens.
    state: np.ndarray  # [1, S], before `ids`.
    log_probs: np.ndarray  # [V], of the token after `ids`.
    is_allowed: np.ndarray | bool  # [V]: the tokens that may come first.
    healed_byte_count: int  # The bytes of that first token that the prompt already contains.


class _RepetitionPenalty:
    """Multiplies the log-probability of each token, other than `<eos>`, that a row has generated."""

    def __init__(self, factor: float, shape: tuple[int, ...], eos_id: int) -> None:
        self._factor = factor
        self._eos_id = eos_id
        self._factors = np.ones(shape, np.float32) if factor != 1 else None  # [B, V]

    def scale_log_probs(self, log_probs: np.ndarray) -> np.ndarray:
        return log_probs if self._factors is None else log_probs * self._factors

    def record_tokens(self, ids: np.ndarray, parents: np.ndarray | slice = slice(None)) -> None:
        """Row r, which continues row `parents[r]`, has generated `ids[r]`."""
        if self._factors is not None:
            self._factors = self._factors[parents]
            self._factors[np.arange(len(ids)), ids] = np.where(ids == self._eos_id, 1, self._factor)


class _Hypothesis(NamedTuple):
    """A beam that has ended."""

    score: float  # Its log-probability with the repetition penalty.
    log_prob: float
    length: int
    beam_index: int  # At its last step.


class Generator:
    """A prompt starts as a scored line does: from a zero hidden state, after `<eos>`."""

    def __init__(self, bundle: ModelBundle) -> None:
        self._bundle = bundle
        self._session = bundle.session
        self._vocabulary = bundle.vocabulary

    def predict_tokens(self, source: str | State, top_k: int) -> list[Prediction]:
        prompt = self._prefill_prompt(source)
        if prompt.healed_byte_count:
            probabilities = decoding.compute_probabilities(array_ops, prompt.log_probs, prompt.is_allowed)
            probabilities, ids = array_ops.top_k(probabilities, top_k)
        else:
            log_probs, ids = array_ops.top_k(prompt.log_probs, top_k)
            probabilities = np.exp(log_probs)
        pairs = zip(self._vocabulary.ids_to_tokens(ids.tolist()), probabilities.tolist(), strict=True)
        return [Prediction(token, probability) for token, probability in pairs if probability]

    def generate_continuations(self, source: str | State, options: Decoding) -> list[Continuation]:
        row_count = max(options.num_samples, options.beam_size)
        for limit, is_met in decoding.evaluate_size_limits(
            row_count, options.max_tokens, len(self._vocabulary)
        ).items():
            if not is_met:
                raise UsageError(f"Cannot generate {row_count:,} × {options.max_tokens:,} tokens in one call: {limit}.")
        prompt = self._prefill_prompt(source)
        penalty = np.zeros(len(self._vocabulary), np.float32)
        if not options.allow_unk:
            penalty[self._vocabulary.unk_id] = -math.inf
        if options.beam_size:
            return self._search_beams(prompt, penalty, options)

        group_size = decoding.get_sample_group_size(len(self._vocabulary))
        starts = range(0, options.num_samples, group_size)
        # Each group has its own stream, so a stop sequence changes no sample.
        generators = np.random.default_rng(options.seed).spawn(len(starts))
        continuations = []
        for start, generator in zip(starts, generators, strict=True):
            sample_count = min(group_size, options.num_samples - start)
            continuations += self._sample_group(prompt, penalty, options, sample_count, generator)
        return continuations

    def _prefill_prompt(self, source: str | State) -> _Prompt:
        tokenizer = self._bundle.tokenizer
        if isinstance(source, State):
            # A state has not consumed its trailing spaces.
            text = source.context_suffix.removeprefix(source.context_suffix.rstrip(" \t"))
            first_id = source.last_id
            state = source.hidden_state[None]
        else:
            text = self._bundle.joiner.line_folding.apply_steps(source)
            first_id = self._vocabulary.eos_id
            state = self._bundle.zero_state
        ids = [first_id, *self._vocabulary.tokens_to_ids(tokenizer.tokenize(text))[0]]
        # Entry r is the bytes of the last r tokens. Only those that start a longer token need a distribution.
        suffixes = [b""]
        rank_ranges = []
        if isinstance(tokenizer, SubwordTokenizer) and tokenizer.name == "subword":
            for token_id in reversed(ids[1:][-decoding.MAX_BACKTRACK_TOKENS :]):
                suffixes.append(tokenizer.token_bytes[token_id] + suffixes[-1])
            rank_ranges = [tokenizer.prefix_index.find_extension_ranks(suffix) for suffix in suffixes]
        tail_length = max((index for index, (start, end) in enumerate(rank_ranges) if start < end), default=0)

        window_start = max(len(ids) - _MAX_WINDOW_TOKENS, 0)
        if window_start:
            state = run_sequence(self._session, ids[: window_start + 1], state, return_log_probs=False).states
        ids = ids[window_start:]
        rows = np.arange(len(ids) - tail_length - 1, len(ids))
        log_probs = self._session.run_forward(np.array(ids, np.int32)[:, None], state, distribution_rows=rows).log_probs
        if not tail_length:
            return _Prompt(ids, state, log_probs[0], True, 0)

        assert isinstance(tokenizer, SubwordTokenizer)
        kept_count, is_allowed = decoding.heal_prompt(
            array_ops,
            log_probs,
            np.array(ids[-tail_length:]),
            tokenizer.prefix_index.ranks,
            np.array(rank_ranges[tail_length::-1]),
        )
        dropped_count = tail_length - int(kept_count)
        return _Prompt(
            ids[: len(ids) - dropped_count], state, log_probs[kept_count], is_allowed, len(suffixes[dropped_count])
        )

    def _compute_prompt_state(self, prompt: _Prompt) -> np.ndarray:
        """Returns the hidden state, [1, S], after all tokens of `prompt`."""
        return self._session.run_forward(np.array(prompt.ids, np.int32)[:, None], prompt.state).state

    def _sample_group(
        self, prompt: _Prompt, penalty: np.ndarray, options: Decoding, sample_count: int, generator: np.random.Generator
    ) -> list[Continuation]:
        parameters = decoding.resolve_sampling_parameters(
            array_ops, np.float32(options.temperature), np.float32(options.top_k), np.float32(options.top_p)
        )
        stop = unicodedata.normalize("NFC", options.stop)
        ids = np.empty((options.max_tokens, sample_count), np.int32)
        token_log_probs = np.empty(ids.shape, np.float32)
        state = self._compute_prompt_state(prompt).repeat(sample_count, axis=0)
        log_probs = prompt.log_probs[None].repeat(sample_count, axis=0)
        next_stop_check = _FIRST_STOP_CHECK_TOKENS

        uniforms = _iterate_uniforms(generator, sample_count)
        repetitions = _RepetitionPenalty(options.repetition_penalty, log_probs.shape, self._vocabulary.eos_id)

        for length in range(1, options.max_tokens + 1):
            logits = repetitions.scale_log_probs(log_probs) + penalty
            if length == 1:
                logits = decoding.mask_logits(array_ops, logits, prompt.is_allowed)
            next_ids = decoding.sample_next_tokens(array_ops, logits, parameters, lambda _: next(uniforms))
            ids[length - 1] = next_ids
            repetitions.record_tokens(next_ids)
            token_log_probs[length - 1] = array_ops.gather_per_row(log_probs, next_ids)
            if stop and length == next_stop_check:
                next_stop_check += length // 2
                if all(stop in self._decode_ids(prompt, sample) for sample in ids[:length].T.tolist()):
                    break
            if length < options.max_tokens:
                log_probs, state = self._session.decode_step(next_ids, state)
        return [
            self._truncate_at_stop(prompt, sample, sample_log_probs, stop)
            for sample, sample_log_probs in zip(ids[:length].T.tolist(), token_log_probs[:length].T, strict=True)
        ]

    def _truncate_at_stop(self, prompt: _Prompt, ids: list[int], log_probs: np.ndarray, stop: str) -> Continuation:
        """Returns the text before `stop`, with the fewest tokens whose text contains `stop`."""
        text = self._decode_ids(prompt, ids)
        length = len(ids)
        if stop and stop in text:
            length = bisect.bisect_left(
                range(length), True, key=lambda end: stop in self._decode_ids(prompt, ids[:end])
            )
            text = text.partition(stop)[0]
        return Continuation(text, self._vocabulary.ids_to_tokens(ids[:length]), float(log_probs[:length].sum()))

    def _search_beams(self, prompt: _Prompt, penalty: np.ndarray, options: Decoding) -> list[Continuation]:
        """A beam ends at the stop sequence or after `max_tokens`. Beams are ranked without length normalization."""
        stop = unicodedata.normalize("NFC", options.stop)
        state = self._compute_prompt_state(prompt)
        log_probs = prompt.log_probs[None]
        repetitions = _RepetitionPenalty(options.repetition_penalty, log_probs.shape, self._vocabulary.eos_id)
        scores = np.zeros(1, np.float32)
        beam_log_probs = np.zeros(1, np.float32)
        tails = np.zeros((1, 0), np.int64)  # Each beam's last ids.
        history = []
        hypotheses: list[_Hypothesis] = []
        for length in range(1, options.max_tokens + 1):
            logits = repetitions.scale_log_probs(log_probs) + penalty
            if length == 1:
                logits = decoding.mask_logits(array_ops, logits, prompt.is_allowed)
            scores, parents, ids = decoding.extend_beams(array_ops, scores, logits, options.beam_size)
            beam_log_probs = beam_log_probs[parents] + log_probs[parents, ids]
            history.append((parents, ids))
            repetitions.record_tokens(ids, parents)

            has_ended = np.full(len(ids), length == options.max_tokens)
            if stop:
                # Each token has at least one byte, and a word's leading space depends on the token before it.
                tails = np.column_stack([tails[parents], ids])[:, -len(stop.encode()) - 1 :]
                tail_prompt = prompt if tails.shape[1] == length else prompt._replace(healed_byte_count=0)
                has_ended |= [stop in self._decode_ids(tail_prompt, tail) for tail in tails.tolist()]
            if has_ended.any():
                # A beam at minus infinity contains a masked token.
                for index in np.flatnonzero(has_ended & np.isfinite(scores)).tolist():
                    hypotheses.append(_Hypothesis(float(scores[index]), float(beam_log_probs[index]), length, index))
                hypotheses = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[: options.num_samples]
                scores = np.where(has_ended, -math.inf, scores)
            # Scores only fall, so no beam can overtake a hypothesis that is ahead of it.
            if scores.max() <= (hypotheses[-1].score if len(hypotheses) == options.num_samples else -math.inf):
                break
            log_probs, state = self._session.decode_step(ids, state[parents])
        return [self._trace_hypothesis(prompt, hypothesis, history, stop) for hypothesis in hypotheses]

    def _trace_hypothesis(
        self, prompt: _Prompt, hypothesis: _Hypothesis, history: list[tuple[np.ndarray, np.ndarray]], stop: str
    ) -> Continuation:
        """`history` has the parent beams and the token ids of each step."""
        beam_index = hypothesis.beam_index
        token_ids = []
        for parents, ids in reversed(history[: hypothesis.length]):
            token_ids.append(int(ids[beam_index]))
            beam_index = parents[beam_index]
        token_ids.reverse()
        text = self._decode_ids(prompt, token_ids)
        text = text.partition(stop)[0] if stop else text
        return Continuation(text, self._vocabulary.ids_to_tokens(token_ids), hypothesis.log_prob)

    def _decode_ids(self, prompt: _Prompt, ids: list[int]) -> str:
        """Returns the text of `ids`, without the bytes that `prompt` already contains."""
        text = self._bundle.tokenizer.detokenize(self._vocabulary.ids_to_tokens(ids))
        return text.encode()[prompt.healed_byte_count :].decode("utf-8", "ignore")


def _iterate_uniforms(generator: np.random.Generator, sample_count: int) -> Iterator[np.ndarray]:
    """Yields random numbers in (0, 1], float32 [2, sample_count, 1], which it generates in blocks for speed."""
    while True:
        yield from 1 - generator.random((_STEPS_PER_RANDOM_BLOCK, 2, sample_count, 1), np.float32)
