import gc
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

import tf_ptb
from tests.support import generate_corpus_text, make_tiny_config, use_temporary_cache, write_text
from tf_ptb.utils.tensorflow_setup import set_environment_defaults

# Test modules import TensorFlow directly, and must run the same kernels as the commands.
set_environment_defaults()
# Use the commands' garbage collection threshold: tracing allocates many long-lived objects.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def default_signal_handlers():
    """Restores the default dispositions of SIGINT and SIGHUP, which some tests send.

    A shell script's background jobs start with SIGINT ignored, and nohup ignores SIGHUP. Subprocesses inherit both.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):  # Windows has no SIGHUP.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "book.txt", generate_corpus_text())


@pytest.fixture(scope="session")
def run(corpus_path, tmp_path_factory):
    """The directory of a completed word-level run on `corpus_path`. Tests must copy it before modifying it."""
    config = make_tiny_config(
        corpus_path, tmp_path_factory.mktemp("runs") / "words", total_epoch=4, max_epoch=2, test_each_epoch=True
    )
    return Path(tf_ptb.fit(config, quiet=True).save_path)


@pytest.fixture(scope="session")
def model(run):
    return tf_ptb.load(run)


@pytest.fixture(scope="session")
def subword_run(corpus_path, tmp_path_factory):
    config = make_tiny_config(
        corpus_path, tmp_path_factory.mktemp("runs") / "subwords", tokenizer="auto", hidden_size=24, num_layers=1
    )
    # The patched value is not part of the token cache's key, so other tests must not share this cache entry.
    with use_temporary_cache(), mock.patch("tf_ptb.text.tokenizers.subword_training._CHARACTERS_PER_SUBWORD", 100):
        return Path(tf_ptb.fit(config.replace(total_epoch=4, max_epoch=2), quiet=True).save_path)


@pytest.fixture(scope="session")
def subword_model(subword_run):
    return tf_ptb.load(subword_run)


@pytest.fixture(scope="session", params=["run", "subword_run"], ids=["words", "subwords"])
def any_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def any_model(any_run, request):
    return request.getfixturevalue("subword_model" if any_run.name == "subwords" else "model")


@pytest.fixture(scope="session")
def ptb_run(tmp_path_factory):
    pytest.importorskip("treebank", reason="needs the [ptb] extra")
    config = tf_ptb.Config(model="test", max_steps=100, save_path=tmp_path_factory.mktemp("runs") / "ptb")
    return Path(tf_ptb.fit(config, quiet=True).save_path)
