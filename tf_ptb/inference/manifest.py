"""manifest.json: what a program needs, besides the graph and vocab.txt, to score text as tf_ptb does."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tf_ptb
from tf_ptb.config import Architecture, Config, field_specs
from tf_ptb.errors import UsageError
from tf_ptb.inference.context import ContextJoiner
from tf_ptb.inference.graph_store import GRAPH_VERSION
from tf_ptb.text import oov_model
from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.tokenizers.base import Tokenizer
from tf_ptb.text.tokenizers.pipeline import Pipeline, Rewrite
from tf_ptb.text.vocabulary import Vocabulary

FILE_NAME = "manifest.json"
ONNX_FILE_NAME = "model.onnx"
GRAPH_FILE_NAME = "inference.onnx"
_FORMAT_VERSION = 1
# Fixed texts, so that a manifest reveals nothing of the corpus.
_TEST_LINES = ["The market wasn't up 8%.", "  two  spaces, “quotes” and a cafe\u0301 ", "北京 👍 qzxv", ""]


def build_manifest(
    architecture: Architecture,
    state_size: int,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    has_independent_lines: bool,
    quantized: bool,
    weights_digest: str,
    score_ids: Callable[[list[int]], float],
) -> dict[str, Any]:
    """`score_ids` returns the exported graph's log-probability of a line's ids, after `<eos>` and a zero state."""
    steps = [*ContextJoiner(tokenizer.name, vocabulary).line_steps, *tokenizer.pipeline.steps]
    rules: dict[str, Any] = {
        "name": tokenizer.name,
        "text_normalization": vocabulary.text_normalization,
        "steps": [
            {"op": "replace", "pattern": step.pattern, "replacement": step.replacement}
            if isinstance(step, Rewrite)
            else {"op": step.value}
            for step in steps
        ],
    }
    if isinstance(tokenizer, subwords.SubwordTokenizer):
        rules |= {
            "split": "longest_match",
            "chunk_pattern": subwords.CHUNK_PATTERN,
            "max_chunk_characters": subwords.MAX_CHUNK_CHARACTERS,
            "space_symbol": subwords.SPACE_SYMBOLS[tokenizer.name],
        }
        spelling = None
    else:
        rules["split"] = "spaces"
        spelling = {
            "boundary_byte": ord(oov_model.BOUNDARY),
            "log_probs": base64.b64encode(vocabulary.bigram_log_probs.astype("<f4").tobytes()).decode(),
        }
    test_vectors = []
    for line in _TEST_LINES:
        ids, spelling_log_probs = vocabulary.tokens_to_ids(_tokenize_line(tokenizer, vocabulary, line))
        test_vectors.append({"text": line, "ids": ids, "log_prob": score_ids(ids) + float(spelling_log_probs.sum())})
    return {
        "format_version": _FORMAT_VERSION,
        "graph_version": GRAPH_VERSION,
        "tf_ptb_version": tf_ptb.__version__,
        "weights_sha256": weights_digest,
        "quantized": quantized,
        "architecture": field_specs.to_dict(Architecture.from_config(architecture)),
        "vocab_size": len(vocabulary),
        "state_size": state_size,
        "special_ids": {"eos": vocabulary.eos_id, "unk": vocabulary.unk_id},
        "extra_symbols": vocabulary.extra_symbols,
        "independent_lines": has_independent_lines,
        "tokenizer": rules,
        "test_vectors": test_vectors,
        "spelling": spelling,
    }


def encode_line(tokenizer: Tokenizer, vocabulary: Vocabulary, line: str) -> list[int]:
    return vocabulary.tokens_to_ids(_tokenize_line(tokenizer, vocabulary, line))[0]


def read_manifest(directory: Path) -> tuple[Config, list[str] | None, list[tuple[str, list[int]]]]:
    """Returns the model's Config, its vocabulary's extra symbols, and the text and ids of each test vector."""
    path = directory / FILE_NAME
    try:
        manifest = json.loads(path.read_bytes())
        versions = manifest["format_version"], manifest["graph_version"]
        if versions == (_FORMAT_VERSION, GRAPH_VERSION):
            config = Config(
                **manifest["architecture"],
                tokenizer=manifest["tokenizer"]["name"],
                text_normalization=manifest["tokenizer"]["text_normalization"],
                shuffle_lines=manifest["independent_lines"],
            )
            extra_symbols = None if manifest["extra_symbols"] is None else list(map(str, manifest["extra_symbols"]))
            return config, extra_symbols, [(str(vector["text"]), vector["ids"]) for vector in manifest["test_vectors"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is missing or corrupt ({error!r}). Export the run again.") from None
    raise UsageError(
        f"{path} has format and graph versions {versions}, and this tf_ptb reads {_FORMAT_VERSION, GRAPH_VERSION}. "
        "Upgrade tf_ptb."
    )


def read_weights_digest(directory: Path) -> str | None:
    """Returns the digest of the weights that the export in `directory` was made from, if it records one."""
    try:
        return json.loads((directory / FILE_NAME).read_bytes())["weights_sha256"]
    except OSError, ValueError, KeyError, TypeError:
        return None


def _tokenize_line(tokenizer: Tokenizer, vocabulary: Vocabulary, line: str) -> list[str]:
    return tokenizer.tokenize(Pipeline(*ContextJoiner(tokenizer.name, vocabulary).line_steps).apply_steps(line))
