"""Opens a run directory or an ONNX export. TensorFlow is imported only to convert a run that lacks a current graph."""

import contextlib
import io
import os
from pathlib import Path

from tf_ptb.config import Config
from tf_ptb.errors import UsageError
from tf_ptb.inference import graph_store, manifest
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.session import CorruptGraphError, GraphFiles, Session
from tf_ptb.inference.trained_model import RunSource, TrainedModel
from tf_ptb.run_directory import RunDirectory
from tf_ptb.stored_formats import evaluates_lines_independently
from tf_ptb.text.tokenizers.factory import create_tokenizer
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.utils import cache, paths

_SPARE_CACHED_GRAPHS = 7


def load_model(path: str | os.PathLike[str]) -> TrainedModel:
    directory = paths.to_local_path(path)
    run_directory = RunDirectory(directory)
    if not run_directory.config.exists():
        if (directory / manifest.ONNX_FILE_NAME).exists():
            return _load_export(directory)
        if (directory / manifest.FILE_NAME).exists() or (directory / "saved_model.pb").exists():
            raise UsageError(
                f"{directory} has no {manifest.ONNX_FILE_NAME}. Pass a run, or an export in --format=onnx."
            )
    metadata = run_directory.read_metadata()
    vocabulary = Vocabulary.read(run_directory.vocab, metadata.extra_symbols, metadata.config.text_normalization)
    create_tokenizer(metadata.config.tokenizer, vocabulary)  # Rejects a mismatch before any conversion.
    session, key = _open_run_graph(run_directory, metadata.config, len(vocabulary))
    # The absolute path stays valid if the process changes its working directory.
    source = RunSource(RunDirectory(directory.absolute()), metadata, key)
    has_independent_lines = evaluates_lines_independently(metadata.config.shuffle_lines, metadata.corpus_version)
    bundle = ModelBundle(session, vocabulary, metadata.config.tokenizer, has_independent_lines)
    return TrainedModel(bundle, metadata.config, source)


def _open_run_graph(run_directory: RunDirectory, config: Config, vocab_size: int) -> tuple[Session, str]:
    """Returns the graph of the run's current model.keras, and its key."""
    if not run_directory.keras_model.is_file():
        raise UsageError(
            f"{run_directory.keras_model} does not exist: it is written after the first epoch. Resume the training."
        )
    cache_directory = cache.get_cache_directory() / "graphs"
    # The open file keeps its contents even if a trainer replaces model.keras meanwhile.
    with run_directory.keras_model.open("rb") as keras_file:
        key = graph_store.compute_graph_key(keras_file, config, vocab_size)
        session = graph_store.open_graph(run_directory.graphs, key) or graph_store.open_graph(cache_directory, key)
        if session:
            return session, key
        files = _convert_keras_file(keras_file, run_directory.keras_model, config, vocab_size)
    with contextlib.suppress(OSError):  # Without a writable cache, each load converts again.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        graph_store.write_graph(cache_directory, key, files)
        graph_store.remove_other_graphs(cache_directory, key, _SPARE_CACHED_GRAPHS)
    return Session(files), key


def _convert_keras_file(keras_file: io.BufferedIOBase, path: Path, config: Config, vocab_size: int) -> GraphFiles:
    from tf_ptb.utils.tensorflow_setup import import_tensorflow

    import_tensorflow()
    from tf_ptb.export import run_files

    return run_files.convert_model(run_files.load_keras_model(keras_file, path, config, vocab_size))


def _load_export(directory: Path) -> TrainedModel:
    config, extra_symbols, test_vectors = manifest.read_manifest(directory)
    vocabulary = Vocabulary.read(directory / "vocab.txt", extra_symbols, config.text_normalization)
    try:
        files = graph_store.read_graph_files(directory / manifest.GRAPH_FILE_NAME, directory / manifest.ONNX_FILE_NAME)
        session = Session(files)
    except (OSError, CorruptGraphError) as error:
        reason = str(error).split("\n")[0]
        raise UsageError(f"The export in {directory} is incomplete or corrupt ({reason}). Export it again.") from None
    bundle = ModelBundle(session, vocabulary, config.tokenizer, config.shuffle_lines)
    if session.vocab_size != len(vocabulary) or any(
        manifest.encode_line(bundle.tokenizer, vocabulary, text) != ids for text, ids in test_vectors
    ):
        raise UsageError(f"{directory / 'vocab.txt'} does not match {manifest.FILE_NAME}. Export the run again.")
    return TrainedModel(bundle, config, None)
