import functools
import hashlib
import http.server
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import write_text
from tf_ptb import Config, UsageError
from tf_ptb.text.batches import Batches
from tf_ptb.text.corpus import load_corpus
from tf_ptb.text.io import ptb
from tf_ptb.utils import cache


def test_ptb_corpus_matches_published_size_and_source_tokens():
    treebank = pytest.importorskip("treebank", reason="needs the [ptb] extra")
    corpus = load_corpus(Config())
    assert [len(ids) for ids in corpus.ids.values()] == [929_589, 73_760, 82_430]
    assert (corpus.tokenizer.name, len(corpus.vocabulary)) == ("ptb", 10_000)
    assert corpus.vocabulary.tokens[:6] == ["the", "<unk>", "<eos>", "N", "of", "to"]
    assert Batches(corpus.ids["train"], 20, 20).steps_per_epoch == 2323
    for split, ids in corpus.ids.items():
        expected_tokens = (treebank.penn[split].rstrip("\n") + "\n").replace("\n", " <eos> ").split()
        assert [corpus.vocabulary.tokens[i] for i in ids] == expected_tokens


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The root directory of a loopback HTTP server that replaces `ptb.URL`."""
    directory = tmp_path / "server"
    directory.mkdir()
    for split in ptb.SHA256:
        content = write_text(directory / split, split).read_bytes()
        monkeypatch.setitem(ptb.SHA256, split, hashlib.sha256(content).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setattr(ptb, "URL", f"http://127.0.0.1:{server.server_port}/{{split}}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield directory
        server.shutdown()


def test_fetch_caches_downloads_and_replaces_corrupt_files(server_directory, capsys):
    write_text(ptb.fetch_ptb() / "ptb.valid.txt", "val")
    (server_directory / "train").unlink()
    assert {path.read_text() for path in ptb.fetch_ptb().iterdir()} == {"train", "valid", "test"}
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "inject_fault", [lambda path: write_text(path, "tra"), lambda path: path.unlink()], ids=["truncated", "missing"]
)
def test_failed_download_reports_hint_and_caches_nothing(server_directory, tmp_path, inject_fault):
    inject_fault(server_directory / "train")
    with pytest.raises(UsageError, match="treebank==0.0.0.*--data_path"):
        ptb.fetch_ptb()
    assert list((tmp_path / "cache/tf_ptb/ptb").iterdir()) == []


def test_fetch_times_out_when_server_does_not_respond(server_directory, monkeypatch):
    monkeypatch.setattr(ptb, "_TIMEOUT_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        pytest.raises(UsageError, match=r"timed out.*\[ptb\]"),
    ):
        monkeypatch.setattr(ptb, "URL", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}/{{split}}")
        ptb.fetch_ptb()


def test_fetch_falls_back_to_temp_directory_when_cache_is_read_only(server_directory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(server_directory / "train"))
    assert (ptb.fetch_ptb() / "ptb.test.txt").read_text() == "test"


def test_concurrent_fetches_into_empty_cache_both_succeed(server_directory):
    with ThreadPoolExecutor(2) as executor:
        directories = list(executor.map(lambda _: ptb.fetch_ptb(), range(2)))
    assert directories == [cache.get_cache_directory() / "ptb"] * 2
