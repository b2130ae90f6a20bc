"""Writes an export directory in any format."""

import json
from pathlib import Path

import numpy as np

from tf_ptb.errors import UsageError
from tf_ptb.export import ownership, verification
from tf_ptb.export.onnx.inference_graph import build_inference_graph
from tf_ptb.export.onnx.standalone_graph import build_standalone_graph
from tf_ptb.export.run_files import compute_weights_digest
from tf_ptb.export.saved_model import writer
from tf_ptb.export.tokenizer_json import build_tokenizer_json
from tf_ptb.export.verification import StepFunction
from tf_ptb.inference import manifest
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.session import create_runtime
from tf_ptb.model import LanguageModel, keras_file
from tf_ptb.model.language_model import get_export_architecture
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.utils import atomic, tensorflow_setup

_TOKENIZER_FILE_NAME = "tokenizer.json"


def export_model(
    model: LanguageModel, bundle: ModelBundle, output_directory: Path, export_format: str, quantize: bool
) -> None:
    """Writes to `output_directory`, which must be new, empty or a previous export in `export_format`."""
    tokenizer = bundle.tokenizer
    vocabulary = bundle.vocabulary
    if export_format == "saved_model":
        writer.write_saved_model(writer.create_graph_generator(model, tokenizer, vocabulary), output_directory)
        return
    ownership.check_output_directory(output_directory, export_format)
    write_graph = _write_onnx_graphs if export_format == "onnx" else _write_litert_graph
    with atomic.write_directory_atomically(output_directory) as directory, tensorflow_setup.filter_stderr():
        run_step = write_graph(model, directory / ownership.MODEL_FILE_NAMES[export_format], quantize)
        verification.verify_export(model, vocabulary.eos_id, run_step, quantize)

        def score_ids(ids: list[int]) -> float:
            state = np.zeros((1, model.state_size), np.float32)
            total = 0.0
            for input_id, target_id in zip([vocabulary.eos_id, *ids], ids, strict=False):
                log_probs, state = run_step(np.array([[input_id]], np.int32), state)
                total += float(log_probs[0, 0, target_id])
            return total

        vocabulary.write(directory / "vocab.txt")
        digest = compute_weights_digest(model)
        contents = {
            manifest.FILE_NAME: manifest.build_manifest(
                get_export_architecture(model.architecture),
                model.state_size,
                tokenizer,
                vocabulary,
                bundle.has_independent_lines,
                quantize,
                digest,
                score_ids,
            )
        }
        if isinstance(tokenizer, SubwordTokenizer):
            contents[_TOKENIZER_FILE_NAME] = build_tokenizer_json(tokenizer, vocabulary.text_normalization)
        for name, content in contents.items():
            atomic.write_text(directory / name, json.dumps(content, indent=1) + "\n")
    if _TOKENIZER_FILE_NAME not in contents:
        # An earlier export of a subword model would leave its tokenizer beside this model.
        (output_directory / _TOKENIZER_FILE_NAME).unlink(missing_ok=True)


def _write_onnx_graphs(model: LanguageModel, path: Path, quantize: bool) -> StepFunction:
    """Writes model.onnx, and the graph for `tf_ptb.load`, which reads its matrices from that file."""
    export_model = keras_file.build_export_model(model)
    graph = build_standalone_graph(export_model, quantize)
    path.write_bytes(graph)
    path.with_name(manifest.GRAPH_FILE_NAME).write_bytes(build_inference_graph(export_model, quantize, graph).graph)
    runtime = create_runtime(graph)
    return lambda ids, state: runtime.run(["log_probs", "next_state"], {"ids": ids, "state": state})


def _write_litert_graph(model: LanguageModel, path: Path, quantize: bool) -> StepFunction:
    try:
        from tf_ptb.export import litert_model
    except ModuleNotFoundError as error:
        raise UsageError(
            f'--format=litert requires the module {error.name}. Run `pip install ".[litert]"` in the repository root.'
        ) from None
    litert_model.write_model(model, path, quantize)
    return litert_model.load_model(path)
