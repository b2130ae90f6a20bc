"""The options of `evaluate`, `generate`, `predict`, `suggest` and `export`."""

import dataclasses
from typing import Any

from tf_ptb.config.field_specs import FieldSpec, ValidatedConfig, define_field
from tf_ptb.config.schema import MAX_SEED, MAX_VOCAB_SIZE
from tf_ptb.errors import UsageError

MAX_TOKENS = 100_000
PREDICT_TOP_K = FieldSpec("The number of tokens to list.", 10, at_least=1)
SUGGEST_TOP_K = FieldSpec("The number of words to suggest.", 3, at_least=1, at_most=1000)
EVALUATION_SPLIT = FieldSpec(
    "The split of the run's corpus to evaluate, if there is no FILE.", "test", ("test", "valid")
)
EXPORT_FORMAT = FieldSpec(
    "The export format; onnx and litert run without TensorFlow.", "saved_model", ("saved_model", "onnx", "litert")
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding(ValidatedConfig):
    """The sampling or beam search options of `generate`."""

    max_tokens: int = define_field(
        "The number of tokens to generate; a line break is one token.", 100, at_least=1, at_most=MAX_TOKENS
    )
    temperature: float = define_field("The softmax temperature; 0 is greedy decoding.", 1.0, at_least=0, at_most=1000)
    top_k: int = define_field(
        "Top-k sampling: keep the k most probable tokens; 0 keeps all.", 0, at_least=0, at_most=MAX_VOCAB_SIZE
    )
    top_p: float = define_field(
        "Nucleus sampling: keep the most probable tokens whose probabilities sum to p.", 1.0, above=0, at_most=1
    )
    repetition_penalty: float = define_field(
        "Multiplies the log-probability of each token that was already generated; 1 disables it.",
        1.0,
        at_least=1,
        at_most=100,
    )
    beam_size: int = define_field("The beam size of a beam search; 0 samples instead.", 0, at_least=0, at_most=4096)
    num_samples: int = define_field(
        "The number of samples, or of best beams, to return.", 1, at_least=1, at_most=10_000
    )
    seed: int | None = define_field(
        "The random seed of sampling. Default: a new one for each call.", None, at_least=0, at_most=MAX_SEED
    )
    allow_unk: bool = define_field("Allow <unk> to be generated.", False)
    stop: str = define_field("A stop sequence, before which each text ends; in a flag, \\n is a line break.", "")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beam_size:
            return
        if (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            raise UsageError(f"--beam_size={self.beam_size} does not sample: omit --temperature, --top_k and --top_p.")
        if not has_enough_beams(self.num_samples, self.beam_size):
            raise UsageError(f"--num_samples={self.num_samples} must be at most --beam_size={self.beam_size}.")


def has_enough_beams(num_samples: Any, beam_size: Any) -> Any:
    """Returns whether a beam search, if any, can return `num_samples` texts. Takes numbers or tensors."""
    return (beam_size == 0) | (num_samples <= beam_size)


def validate_export_options(format: str, quantize: bool) -> None:
    if EXPORT_FORMAT.validate_value("format", format, str) == "saved_model" and quantize:
        raise UsageError("--quantize requires --format=onnx or litert, not saved_model.")
