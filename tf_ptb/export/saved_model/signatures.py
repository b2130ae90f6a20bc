"""The serving signatures of the SavedModel."""

from collections.abc import Callable

import tensorflow as tf

from tf_ptb.config import MAX_SEED, PREDICT_TOP_K, Decoding, field_specs
from tf_ptb.config.inference_options import has_enough_beams
from tf_ptb.export.saved_model import string_ops, unicode
from tf_ptb.export.saved_model.generation import DECODING_SPECS, GraphGenerator, get_graph_options
from tf_ptb.export.saved_model.scoring import GraphScorer
from tf_ptb.export.saved_model.tokenization import GraphTokenizer
from tf_ptb.inference import decoding
from tf_ptb.model import LanguageModel
from tf_ptb.text.normalization import FRAGMENT_PIPELINES

# The value of `seed` that requests a new random seed on each call.
_RANDOM_SEED_SENTINEL = -1
_PADDING_ID = -1
_PROMPT_SPEC = tf.TensorSpec([None], tf.string, "prompt")
_TEXT_SPEC = tf.TensorSpec([None], tf.string, "text")
_CONTEXT_SPEC = tf.TensorSpec([None], tf.string, "context")
_IDS_SPEC = tf.TensorSpec([None, None], tf.int32, "ids")
_EOS_SPEC = tf.TensorSpec([], tf.bool, "eos")
_BATCH_SIZE_SPEC = tf.TensorSpec([], tf.int32, "batch_size")
_TOP_K_SPEC = tf.TensorSpec([], tf.int32, "top_k")

type Outputs = dict[str, tf.Tensor]
type Signatures = dict[str, tf.types.experimental.ConcreteFunction]


def build_signatures(generator: GraphGenerator) -> Signatures:
    """Traces all signatures for the model and tokenizer of `generator`, and returns them by key."""
    return (
        _build_model_signatures(generator.runner.model)
        | _build_tokenizer_signatures(generator.tokenizer)
        | _build_scoring_signatures(GraphScorer(generator.runner, generator.tokenizer))
        | _build_generation_signatures(generator)
    )


def _build_model_signatures(model: LanguageModel) -> Signatures:
    """Builds `initial_state` and `step`, which operate on token ids and hidden states."""

    def get_initial_state(batch_size: tf.Tensor) -> Outputs:
        return {"state": model.initial_state(batch_size)}

    def run_step(ids: tf.Tensor, state: tf.Tensor) -> Outputs:
        # Keras's Embedding would interpret a negative id as an index from the end.
        with tf.control_dependencies([tf.debugging.assert_non_negative(ids)]):
            # The recurrent loop cannot infer its output shape for zero time steps.
            empty_logits = tf.zeros([tf.shape(ids)[0], 0, model.vocab_size])
            logits, state = tf.cond(tf.shape(ids)[1] > 0, lambda: model(ids, state), lambda: (empty_logits, state))
        return {"log_probs": tf.nn.log_softmax(logits), "state": state}

    return {
        "initial_state": _trace_signature(get_initial_state, _BATCH_SIZE_SPEC),
        "step": _trace_signature(run_step, _IDS_SPEC, tf.TensorSpec([None, model.state_size], name="state")),
    }


def _build_tokenizer_signatures(tokenizer: GraphTokenizer) -> Signatures:
    """Builds `tokenize` and `detokenize`, whose ids [N, T] are padded with `_PADDING_ID`."""

    def tokenize_text(text: tf.Tensor) -> Outputs:
        normalization = FRAGMENT_PIPELINES[tokenizer.vocabulary.text_normalization]
        tokens = tokenizer.tokenize(string_ops.apply_pipeline(text, normalization))
        flat_ids, _ = tokenizer.tokens_to_ids(tokens.values)
        return {
            "ids": tokens.with_values(flat_ids).to_tensor(_PADDING_ID),
            "tokens": tokens.with_values(unicode.compose(tokens.values)).to_tensor(),
            "lengths": tf.cast(tokens.row_lengths(), tf.int32),
        }

    def detokenize_ids(ids: tf.Tensor) -> Outputs:
        return {"text": tokenizer.decode_ids(tf.ragged.boolean_mask(ids, ids != _PADDING_ID))}

    return {
        "tokenize": _trace_signature(tokenize_text, _TEXT_SPEC),
        "detokenize": _trace_signature(detokenize_ids, _IDS_SPEC),
    }


def _build_scoring_signatures(scorer: GraphScorer) -> Signatures:
    """Builds `serving_default` and `score_with`, which also takes `context` and `eos`."""

    def cast_metrics(metrics: Outputs) -> Outputs:
        return {
            name: tf.saturate_cast(values, tf.float32) if values.dtype.is_floating else values
            for name, values in metrics.items()
        }

    def score_text(text: tf.Tensor) -> Outputs:
        return cast_metrics(scorer.score_lines(text))

    def score_with_context(text: tf.Tensor, context: tf.Tensor, eos: tf.Tensor) -> Outputs:
        # As in the Python API, only `eos` determines whether <eos> is scored, even if `text` ends with a newline.
        text = tf.where(eos, text, tf.strings.regex_replace(text, r"\r?\n$", ""))
        return cast_metrics(scorer.score_after_contexts(text, tf.broadcast_to(context, tf.shape(text)), eos))

    return {
        "serving_default": _trace_signature(score_text, _TEXT_SPEC),
        "score_with": _trace_signature(score_with_context, _TEXT_SPEC, _CONTEXT_SPEC, _EOS_SPEC),
    }


def _build_generation_signatures(generator: GraphGenerator) -> Signatures:
    """Builds `predict` and `generate`, each with a `_with` variant, because signatures have no optional inputs."""

    def generate_with_options(prompt: tf.Tensor, *option_values: tf.Tensor) -> Outputs:
        options = dict(zip(DECODING_SPECS, option_values, strict=True))
        # Use the raw op, because tf.random.uniform would embed the exporting process's global seed in the graph.
        random_seed = tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=0, maxval=MAX_SEED)
        options["seed"] = tf.where(options["seed"] == _RANDOM_SEED_SENTINEL, random_seed, options["seed"])
        constraints = _evaluate_decoding_constraints(options, tf.size(prompt), generator.runner.model.vocab_size)
        assertions = [tf.debugging.Assert(is_satisfied, [message]) for message, is_satisfied in constraints.items()]
        with tf.control_dependencies(assertions):
            return generator.generate_texts(tf.identity(prompt), options)

    default_values = get_graph_options(Decoding(), _RANDOM_SEED_SENTINEL).values()
    predict_with = _trace_signature(generator.predict_tokens, _PROMPT_SPEC, _TOP_K_SPEC)
    generate_with = _trace_signature(generate_with_options, _PROMPT_SPEC, *DECODING_SPECS.values())

    def predict_with_defaults(prompt: tf.Tensor) -> Outputs:
        return predict_with(prompt, tf.constant(PREDICT_TOP_K.default))

    def generate_with_defaults(prompt: tf.Tensor) -> Outputs:
        return generate_with(prompt, *map(tf.constant, default_values))

    return {
        "predict": _trace_signature(predict_with_defaults, _PROMPT_SPEC),
        "predict_with": predict_with,
        "generate": _trace_signature(generate_with_defaults, _PROMPT_SPEC),
        "generate_with": generate_with,
    }


def _evaluate_decoding_constraints(
    options: dict[str, tf.Tensor], prompt_count: tf.Tensor, vocab_size: int
) -> dict[str, tf.Tensor]:
    """Maps the error message of each `Decoding` constraint to a bool scalar: whether `options` satisfies it."""
    values = {name: tf.cast(value, tf.float64) for name, value in options.items()}
    constraints = {
        "num_samples must be at most beam_size": has_enough_beams(values["num_samples"], values["beam_size"])
    }
    for name, (value_type, spec) in field_specs.get_field_specs(Decoding).items():
        if value_type in (int, float) and name in values:
            constraints[f"{name} must be {spec.range_description}"] = spec.is_in_range(values[name])
    row_count = tf.maximum(tf.cast(prompt_count, tf.float64) * values["num_samples"], values["beam_size"])
    return constraints | decoding.evaluate_size_limits(row_count, values["max_tokens"], vocab_size)


def _trace_signature(
    function: Callable[..., Outputs], *input_specs: tf.TensorSpec
) -> tf.types.experimental.ConcreteFunction:
    def call_with_valid_utf8(*inputs: tf.Tensor) -> Outputs:
        # The tokenizer uses an invalid byte as a separator, so one in a request could corrupt the rest of its batch.
        return function(
            *(tf.strings.unicode_transcode(x, "UTF-8", "UTF-8") if x.dtype == tf.string else x for x in inputs)
        )

    return tf.function(call_with_valid_utf8, autograph=False).get_concrete_function(*input_specs)
