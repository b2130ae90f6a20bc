"""The workloads on which tf_ptb and its peers are timed, one per row of the results table."""

import dataclasses
import random
from pathlib import Path

import numpy as np

from tf_ptb import Config

SCORED_LINE_COUNT = 10_000
SAMPLED_WORD_COUNT = 1000
STREAM_WORD_COUNT = 40_000
SINGLE_LINE_CALL_COUNT = 200
TOP_K = 10  # For the peers' predict task.

_ZIPF_SAMPLE_COUNT = 500_000
_ZIPF_WORDS_PER_LINE = 20
_RANDOM_SHAPE_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Row:
    """The specification of one benchmark."""

    task: str  # train, perplexity, score, sample, line or predict. The last two process one line per call.
    overrides: dict = dataclasses.field(default_factory=dict)
    use_saved_model: bool = False

    def create_config(self, directory: Path) -> Config:
        """Returns the row's config. A non-default word `vocab_size` gets a synthetic corpus in `directory`."""
        # Disable the scaling of presets to the corpus size, which the peers do not implement.
        config = Config(**self.overrides, tuned_for_tokens=0)
        if config.vocab_size == Config().vocab_size or config.tokenizer == "subword":
            return config
        return config.replace(data_path=write_zipf_corpus(directory, config.vocab_size), tokenizer="words")


@dataclasses.dataclass(frozen=True)
class Workload:
    """The inputs that every backend receives, so that all perform the same computation."""

    task: str
    config: Config
    tokens: list[str]
    train_ids: np.ndarray
    cluster_ranges: list[range]  # The token ids of the softmax head and of each tail cluster.
    flops_per_word: float
    run_directory: Path  # For an inference task, holds a trained model and its ONNX exports.

    def decode_lines(self, token_count: int | None = None) -> list[str]:
        """Returns the complete lines in the first `token_count` training tokens, or in all of them."""
        stream = " ".join(self.tokens[token_id] for token_id in self.train_ids[:token_count])
        return [line.strip() for line in stream.split("<eos>")[:-1]]

    def get_input_lines(self) -> list[str]:
        """Returns the input of an inference task."""
        if self.task == "perplexity":
            return self.decode_lines(STREAM_WORD_COUNT)
        line_count = SCORED_LINE_COUNT if self.task == "score" else SINGLE_LINE_CALL_COUNT
        return self.decode_lines()[:line_count]


def write_zipf_corpus(directory: Path, vocab_size: int) -> Path:
    """Writes `vocab_size` synthetic words with a Zipf distribution, each at least once, and returns the path."""
    weights = 1 / np.arange(1, vocab_size + 1)
    sampled_ids = np.random.default_rng(0).choice(vocab_size, _ZIPF_SAMPLE_COUNT, p=weights / weights.sum())
    word_ids = np.concatenate([np.arange(vocab_size), sampled_ids])
    path = directory / f"zipf-{vocab_size}.txt"
    with path.open("w") as file:
        for word_number, word_id in enumerate(word_ids, 1):
            separator = "\n" if word_number % _ZIPF_WORDS_PER_LINE == 0 else " "
            file.write(f"w{word_id}{separator}")
    return path


def _build_random_shape_rows(seed: int) -> dict[str, Row]:
    rng = random.Random(seed)
    rows = {}
    for _ in range(_RANDOM_SHAPE_COUNT):
        shape = {
            "hidden_size": rng.randint(64, 1000),
            "batch_size": rng.randint(4, 128),
            "num_steps": rng.randint(10, 100),
        }
        name = "shape-{hidden_size}x{batch_size}x{num_steps}".format(**shape)
        # The preset's learning rate is too high for some shapes.
        rows[name] = Row("train", shape | {"learning_rate": 0.01})
    return rows


def build_rows(seed: int) -> dict[str, Row]:
    """Returns all rows by name. `seed` determines the random model shapes."""
    presets = ("quick", "strong", "best", "small", "medium", "large")
    return {
        **{preset: Row("train", {"model": preset}) for preset in presets},
        "float32": Row("train", {"precision": "float32"}),
        **{cell: Row("train", {"cell": cell}) for cell in ("gru", "rnn")},
        "chars": Row("train", {"tokenizer": "chars"}),
        "subword": Row("train", {"model": "quick", "tokenizer": "subword", "vocab_size": 1000}),
        "vocab-33000": Row("train", {"vocab_size": 33_000}),
        **_build_random_shape_rows(seed),
        **{task: Row(task) for task in ("perplexity", "score", "sample", "line", "predict")},
        **{f"{task}-quick": Row(task, {"model": "quick"}) for task in ("score", "sample", "line", "predict")},
        **{f"served-{task}": Row(task, use_saved_model=True) for task in ("score", "sample", "line")},
        "smoke": Row("train", {"model": "test", "vocab_size": 50}),
    }
