"""The configuration schema, field specs, presets and flagfiles."""

from tf_ptb.config.inference_options import (
    EVALUATION_SPLIT,
    EXPORT_FORMAT,
    MAX_TOKENS,
    PREDICT_TOP_K,
    SUGGEST_TOP_K,
    Decoding,
    validate_export_options,
)
from tf_ptb.config.schema import (
    DEFAULT_ENCODING,
    DEFAULT_FIELD,
    MAX_SEED,
    TEXT_FIELD_HELP,
    UTTERANCE_IDS_HELP,
    Architecture,
    Config,
    Regularization,
)

__all__ = [
    "DEFAULT_ENCODING",
    "DEFAULT_FIELD",
    "EVALUATION_SPLIT",
    "EXPORT_FORMAT",
    "MAX_SEED",
    "MAX_TOKENS",
    "PREDICT_TOP_K",
    "SUGGEST_TOP_K",
    "TEXT_FIELD_HELP",
    "UTTERANCE_IDS_HELP",
    "Architecture",
    "Config",
    "Decoding",
    "Regularization",
    "validate_export_options",
]
