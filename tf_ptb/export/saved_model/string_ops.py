"""The TensorFlow counterparts of text/tokenizers/string_ops.py. Every text is a string tensor, [N]."""

import tensorflow as tf

from tf_ptb.export.saved_model import unicode
from tf_ptb.text.tokenizers.pipeline import Operation, Pipeline, Rewrite

_OPERATIONS = {
    Operation.NFC: unicode.compose,
    Operation.NFD: unicode.decompose,
    # ASCII goes first: UTF-8 lowercasing depends on the locale, and Turkish maps I to a dotless i.
    Operation.LOWERCASE: lambda texts: tf.strings.lower(tf.strings.lower(texts), encoding="utf-8"),
    Operation.END_LINE: lambda texts: tf.strings.regex_replace(texts, r"\n?$", "\n", replace_global=False),
}

is_full_match = tf.strings.regex_full_match
where = tf.where


def apply_pipeline(texts: tf.Tensor, pipeline: Pipeline) -> tf.Tensor:
    for step in pipeline.steps:
        if isinstance(step, Rewrite):
            texts = tf.strings.regex_replace(texts, step.pattern, step.replacement)
        else:
            texts = _OPERATIONS[step](texts)
    return texts


def get_first_character(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(texts, 0, 1, unit="UTF8_CHAR")
