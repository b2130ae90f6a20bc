"""The SavedModel's prediction, sampling and beam search. inference/decoding.py has the arithmetic of a step."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ptb.config import Decoding, field_specs
from tf_ptb.export.saved_model import array_ops, string_ops
from tf_ptb.export.saved_model.batch_runner import BatchRunner
from tf_ptb.export.saved_model.tokenization import GraphTokenizer
from tf_ptb.export.saved_model.unicode import STRINGS_SPEC
from tf_ptb.inference import decoding
from tf_ptb.inference.context import ContextJoiner
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer

_DTYPES = {int: tf.int32, float: tf.float32, bool: tf.bool}
# The options that the graphs take. A released signature cannot gain an input, since all of its inputs are required.
DECODING_SPECS = {
    name: tf.TensorSpec([], _DTYPES[value_type], name)
    for name, (value_type, _) in field_specs.get_field_specs(Decoding).items()
    if name not in ("stop", "repetition_penalty")
}
# The random keys reserved for each token. Rejection sampling needs about log2 of the vocabulary size.
_KEYS_PER_TOKEN = 1024

type Options = dict[str, tf.Tensor]


class PromptState(NamedTuple):
    """N prompts after prefill and token healing."""

    last_ids: tf.Tensor  # int32 [N]
    rnn_states: tf.Tensor  # [N, S], before the last token.
    is_allowed: tf.Tensor  # bool [N, V or 1]: the tokens that may come first.
    healed_byte_counts: tf.Tensor  # int32 [N]: the bytes of that first token that the prompt already contains.

    def gather_rows(self, rows: tf.Tensor) -> PromptState:
        return PromptState(*(tf.gather(field, rows) for field in self))

    def mask_first_token(self, step: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Applies `is_allowed` to `logits`, [N, V], if `step` is 0."""
        if self.is_allowed.shape[1] == 1:
            return logits
        return decoding.mask_logits(array_ops, logits, self.is_allowed | (step > 0))


class GraphGenerator:
    """Every method takes prompts, string [N]. A prompt starts from a zero hidden state, after `<eos>`."""

    def __init__(self, runner: BatchRunner, tokenizer: GraphTokenizer) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self._vocabulary = tokenizer.vocabulary
        self._folding = ContextJoiner(tokenizer.tokenizer.name, tokenizer.vocabulary).line_folding
        self.tables = list(tokenizer.tables)  # A SavedModel must track these.
        subword_tokenizer = tokenizer.tokenizer
        self._healer = None
        if isinstance(subword_tokenizer, SubwordTokenizer) and subword_tokenizer.name == "subword":
            self._healer = _PromptHealer(runner, subword_tokenizer)
            self.tables.append(self._healer.range_indices)
        self._prefill = tf.function(self._prefill_prompts, [STRINGS_SPEC], autograph=False)
        signature = [STRINGS_SPEC, DECODING_SPECS]
        self._sample = tf.function(functools.partial(self._decode, self._sample_groups), signature, autograph=False)
        self._search = tf.function(functools.partial(self._decode, self._search_prompts), signature, autograph=False)

    def predict_tokens(self, prompts: tf.Tensor, top_k: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `tokens` and `probabilities`, each [N, top_k], most probable first."""
        state = self._prefill(prompts)
        log_probs, _ = self.runner.decode_step(state.last_ids, state.rnn_states)
        probabilities = decoding.compute_probabilities(array_ops, log_probs, state.is_allowed)
        probabilities, ids = tf.math.top_k(probabilities, tf.minimum(top_k, len(self._vocabulary)))
        return {"tokens": self.tokenizer.ids_to_tokens(ids), "probabilities": probabilities}

    def generate_texts(self, prompts: tf.Tensor, options: Options) -> dict[str, tf.Tensor]:
        """Returns `text` and `log_prob`, each [N, num_samples], and `tokens`, [N, num_samples, max_tokens]."""
        return tf.cond(
            options["beam_size"] > 0, lambda: self._search(prompts, options), lambda: self._sample(prompts, options)
        )

    def generate_sample(self, token_count: int, seed: int) -> str:
        """Returns one text for TensorBoard. The export then reuses the traced graph."""
        options = get_graph_options(Decoding(max_tokens=token_count), seed)
        return self._sample(tf.constant([""]), options)["text"].numpy()[0, 0].decode()

    def _prefill_prompts(self, prompts: tf.Tensor) -> PromptState:
        tokens = self.tokenizer.tokenize(string_ops.apply_pipeline(prompts, self._folding))
        ids, _ = self.tokenizer.tokens_to_ids(tokens.values)
        healer = self._healer
        if healer is None:
            lengths = tf.cast(tokens.row_lengths(), tf.int32)
            all_allowed = tf.ones([tf.size(lengths), 1], tf.bool)
            return PromptState(*self.runner.prefill_lines(ids, lengths), all_allowed, tf.zeros_like(lengths))
        scalar_spec = tf.TensorSpec([], tf.int32)
        state_spec = tf.TensorSpec([self.runner.model.state_size])
        output_specs = PromptState(
            scalar_spec, state_spec, tf.TensorSpec([len(self._vocabulary)], tf.bool), scalar_spec
        )
        spans = tokens.row_starts(), tokens.row_limits()
        return tf.map_fn(
            lambda span: healer.heal_prompt(ids[span[0] : span[1]]), spans, fn_output_signature=output_specs
        )

    def _decode(
        self, choose_ids: Callable[..., tuple[tf.Tensor, tf.Tensor]], prompts: tf.Tensor, options: Options
    ) -> dict[str, tf.Tensor]:
        unk_penalty = tf.where(options["allow_unk"], 0.0, -math.inf)
        penalty = tf.one_hot(self._vocabulary.unk_id, len(self._vocabulary), unk_penalty, 0.0)
        state = self._prefill(prompts)
        ids, log_probs = choose_ids(state, penalty, options)
        ids = tf.reshape(ids, [-1, options["max_tokens"]])
        texts = self.tokenizer.decode_ids(tf.RaggedTensor.from_tensor(ids))
        lengths = tf.strings.length(texts)
        healed_byte_counts = tf.repeat(state.healed_byte_counts, options["num_samples"])
        texts = tf.strings.substr(texts, tf.minimum(healed_byte_counts, lengths), lengths)
        shape = [tf.size(prompts), options["num_samples"]]
        return {
            "text": tf.reshape(texts, shape),
            "tokens": tf.reshape(self.tokenizer.ids_to_tokens(ids), [*shape, options["max_tokens"]]),
            "log_prob": tf.reshape(log_probs, shape),
        }

    def _sample_groups(self, state: PromptState, penalty: tf.Tensor, options: Options) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids, [N * num_samples, max_tokens], and their log-probabilities, [N * num_samples]."""
        group_size = decoding.get_sample_group_size(len(self._vocabulary))
        prompt_indices = tf.repeat(tf.range(tf.size(state.last_ids)), options["num_samples"])

        def sample_next_group(group: tf.Tensor, ids: tf.Tensor, log_probs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            group_state = state.gather_rows(prompt_indices[group * group_size : (group + 1) * group_size])
            new_ids, new_log_probs = self._sample_group(group_state, penalty, options, group * options["max_tokens"])
            return group + 1, tf.concat([ids, new_ids], axis=0), tf.concat([log_probs, new_log_probs], axis=0)

        _, ids, log_probs = tf.while_loop(
            lambda group, *_: group * group_size < tf.size(prompt_indices),
            sample_next_group,
            (tf.constant(0), tf.zeros([0, options["max_tokens"]], tf.int32), tf.zeros([0])),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None]), tf.TensorShape([None])),
            parallel_iterations=1,
        )
        return ids, log_probs

    def _sample_group(
        self, prompts: PromptState, penalty: tf.Tensor, options: Options, first_key: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        top_k = tf.cast(options["top_k"], tf.float32)
        parameters = decoding.resolve_sampling_parameters(array_ops, options["temperature"], top_k, options["top_p"])

        def sample_step(step: tf.Tensor, ids: tf.Tensor, state: tf.Tensor, totals: tf.Tensor, history: Any) -> Any:
            def sample_uniform(attempt: tf.Tensor) -> tf.Tensor:
                key = tf.stack([options["seed"], (first_key + step) * _KEYS_PER_TOKEN + attempt])
                return 1 - tf.random.stateless_uniform([2, tf.size(prompts.last_ids), 1], key)

            log_probs, state = self.runner.decode_step(ids, state)
            logits = prompts.mask_first_token(step, log_probs + penalty)
            ids = decoding.sample_next_tokens(array_ops, logits, parameters, sample_uniform)
            return step + 1, ids, state, totals + array_ops.gather_per_row(log_probs, ids), history.write(step, ids)

        history = tf.TensorArray(tf.int32, options["max_tokens"], element_shape=[None])
        variables = 0, prompts.last_ids, prompts.rnn_states, tf.zeros_like(prompts.last_ids, tf.float32), history
        *_, totals, history = tf.while_loop(lambda step, *_: step < options["max_tokens"], sample_step, variables)
        return tf.transpose(history.stack()), totals

    def _search_prompts(self, state: PromptState, penalty: tf.Tensor, options: Options) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids, [N, num_samples, max_tokens], and their log-probabilities, [N, num_samples]."""

        def search_all_prompts() -> tuple[tf.Tensor, tf.Tensor]:
            return tf.map_fn(
                lambda row: self._search_beams(
                    state.gather_rows(tf.fill([options["beam_size"]], row)), penalty, options
                ),
                tf.range(tf.size(state.last_ids)),
                fn_output_signature=(tf.int32, tf.float32),
                parallel_iterations=1,
            )

        # Without prompts, map_fn cannot infer the shape of its results.
        no_results = tf.zeros([0, 0, 0], tf.int32), tf.zeros([0, 0])
        return tf.cond(tf.size(state.last_ids) > 0, search_all_prompts, lambda: no_results)

    def _search_beams(self, beams: PromptState, penalty: tf.Tensor, options: Options) -> tuple[tf.Tensor, tf.Tensor]:
        """`beams` is one prompt, repeated. Beams beyond the possible texts get a log-probability of minus infinity."""
        beam_size = options["beam_size"]

        def search_step(step: tf.Tensor, ids: tf.Tensor, state: tf.Tensor, totals: tf.Tensor, history: Any) -> Any:
            log_probs, state = self.runner.decode_step(ids, state)
            logits = beams.mask_first_token(step, log_probs + penalty)
            totals, parents, ids = decoding.extend_beams(array_ops, totals, logits, beam_size)
            return step + 1, ids, tf.gather(state, parents), totals, history.write(step, tf.stack([parents, ids]))

        history = tf.TensorArray(tf.int32, options["max_tokens"], element_shape=[2, None])
        # All beams start out identical, so only the first has a nonzero probability.
        variables = 0, beams.last_ids, beams.rnn_states, tf.math.log(tf.one_hot(0, beam_size)), history
        *_, totals, history = tf.while_loop(lambda step, *_: step < options["max_tokens"], search_step, variables)
        best_beams = tf.range(options["num_samples"])
        path = tf.scan(
            lambda later, entry: tf.gather(entry, later[0], axis=1),
            history.stack(),
            tf.stack([best_beams, best_beams]),
            reverse=True,
        )
        return tf.transpose(path[:, 1]), totals[: options["num_samples"]]


class _PromptHealer:
    """Gathers the inputs of `decoding.heal_prompt` in a graph."""

    def __init__(self, runner: BatchRunner, tokenizer: SubwordTokenizer) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        prefixes = [b"", *tokenizer.longest_matches]
        self.range_indices = array_ops.create_lookup_table({prefix: index + 1 for index, prefix in enumerate(prefixes)})
        # Entry 0 is the empty range, for bytes that start no token.
        self._rank_ranges = [(0, 0), *map(tokenizer.prefix_index.find_extension_ranks, prefixes)]

    def heal_prompt(self, ids: tf.Tensor) -> PromptState:
        """Returns the unbatched state after the prompt `ids`, int32 [T]."""
        model = self._runner.model
        head = ids[: -decoding.MAX_BACKTRACK_TOKENS]
        tail = ids[-decoding.MAX_BACKTRACK_TOKENS :]
        state = self._runner.prefill_lines(head, tf.shape(head))
        features, _ = model.compute_features(tf.concat([state.last_ids, tail], axis=0)[:, None], state.rnn_states)
        log_probs = tf.nn.log_softmax(model.compute_logits(features[:, 0]))
        is_kept = tf.sequence_mask(tf.range(tf.size(tail) + 1), tf.size(tail))
        suffixes = tf.strings.reduce_join(tf.where(is_kept, "", tf.gather(self._tokenizer.token_bytes, tail)), axis=1)
        rank_ranges = tf.gather(self._rank_ranges, tf.maximum(self.range_indices.lookup(suffixes), 0))
        ranks = tf.constant(self._tokenizer.prefix_index.ranks)
        kept_count, is_allowed = decoding.heal_prompt(array_ops, log_probs, tail, ranks, rank_ranges)
        state = self._runner.prefill_sequences(tail[:kept_count], kept_count[None], state, [0])
        return PromptState(state.last_ids[0], state.rnn_states[0], is_allowed, tf.strings.length(suffixes[kept_count]))


def get_graph_options(options: Decoding, default_seed: int) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in DECODING_SPECS}
    return values if options.seed is not None else values | {"seed": default_seed}
