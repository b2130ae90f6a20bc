"""Runs the Python examples in docs/ and checks the manual's relative links."""

import importlib.util
import re
import shutil
import subprocess
import sys
from unittest import mock
from urllib.parse import urlsplit

import pytest
import tensorflow as tf

from docs import generate_flags
from tests.support import ROOT, generate_corpus_text, write_text
from tf_ptb.model.kernels.cells import CELLS
from tf_ptb.model.recurrent_stack import KERAS_LAYERS

MANUAL_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    """Runs the page's examples in one namespace and returns their count."""
    namespace = {}
    examples = extract_examples(page)
    for example in examples:
        # pyctcdecode pins an older NumPy, so it is not in the [test] extra. .ci/run installs it without the pin.
        if "import pyctcdecode" in example and not importlib.util.find_spec("pyctcdecode"):
            continue
        exec(example, namespace)
    return len(examples)


def read_without_code_blocks(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def extract_anchors(path):
    """Returns the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_without_code_blocks(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(path):
    """Returns the page's relative links whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", read_without_code_blocks(path)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = path.parent / url.path if url.path else path
        if not target.exists() or (url.fragment and url.fragment not in extract_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("path", MANUAL_PAGES, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(path):
    assert find_broken_links(path) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `fit` method\n```sh\n# comment\n```\n"
        "[a](#the-fit-method) [b](page.md#the-fit-method) [c](https://example.com/x) [d](missing.md) [e](#comment)\n"
    )
    assert find_broken_links(page) == ["missing.md", "#comment"]


def test_flag_reference_matches_the_field_specs_word_for_word():
    page = generate_flags.PAGE.read_text(encoding="utf-8")
    commands = {path.stem for path in (ROOT / "tf_ptb").glob("*.py") if "FLAGS =" in path.read_text(encoding="utf-8")}
    assert {section[2] for section in generate_flags.SECTION_PATTERN.finditer(page)} == commands | {"export"}
    assert page == generate_flags.render_page(page), "Run: python docs/generate_flags.py"


def test_recurrence_examples_pass():
    assert run_examples("recurrence.md") == 3


@pytest.mark.parametrize("page", ["inference.md", "serving.md"])
def test_inference_examples_pass_on_trained_run(page, run, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/small").symlink_to(run)
    monkeypatch.chdir(tmp_path)
    assert run_examples(page) > 0


@pytest.mark.parametrize(("page", "example_count"), [("own-text.md", 1), ("code.md", 4)])
def test_training_examples_pass(page, example_count, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))
    write_text(tmp_path / "book.txt", generate_corpus_text(100))
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch("tf_ptb.export.saved_model.writer.write_saved_model"),
        mock.patch.dict(CELLS),
        mock.patch.dict(KERAS_LAYERS),
    ):
        assert run_examples(page) == example_count


def test_recipe_examples_pass_and_autocomplete_runs_without_tensorflow(subword_run, tmp_path, monkeypatch):
    shutil.copytree(subword_run, tmp_path / "runs/book")
    monkeypatch.chdir(tmp_path)
    assert run_examples("recipes.md") == 8
    import_blocker = "import sys; sys.modules.update(tensorflow=None, tf_ptb=None)\n"
    subprocess.run([sys.executable, "-c", import_blocker + extract_examples("recipes.md")[-1]], check=True)
