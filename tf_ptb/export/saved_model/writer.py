"""Writes the SavedModel, which uses float32 and standard ops without XLA, and embeds the tokenizer and vocabulary."""

from pathlib import Path

import tensorflow as tf

from tf_ptb.export import ownership
from tf_ptb.export.saved_model.batch_runner import BatchRunner
from tf_ptb.export.saved_model.generation import GraphGenerator
from tf_ptb.export.saved_model.signatures import build_signatures
from tf_ptb.export.saved_model.tokenization import GraphTokenizer
from tf_ptb.model import LanguageModel
from tf_ptb.text.tokenizers.base import Tokenizer
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.utils import atomic, paths
from tf_ptb.utils.tensorflow_setup import translate_resource_errors


def create_graph_generator(model: LanguageModel, tokenizer: Tokenizer, vocabulary: Vocabulary) -> GraphGenerator:
    return GraphGenerator(BatchRunner(model, vocabulary.eos_id), GraphTokenizer(tokenizer, vocabulary))


def write_saved_model(generator: GraphGenerator, output_directory: Path) -> None:
    """Writes the model and tokenizer of `generator`, and reuses any graphs that it has already traced.

    `output_directory` must be new, empty or a previous export, in which unrelated files are preserved.
    """
    paths.check_saved_model_path(output_directory)
    ownership.check_output_directory(output_directory, "saved_model")
    root = tf.Module()
    # Track only the variables, because tracking the Keras model would also save its training state.
    root.weights = [parameter.variable for parameter in generator.runner.model.parameters]
    root.tables = generator.tables
    signatures = build_signatures(generator)
    with (
        translate_resource_errors("Use a machine with more memory."),
        atomic.write_directory_atomically(output_directory) as temp_directory,
    ):
        tf.saved_model.save(root, str(temp_directory), signatures)
