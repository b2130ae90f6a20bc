"""An ONNX export's manifest.json and tokenizer.json, as other programs read them."""

import json
import os
import random
import re
import shutil
import subprocess
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

import tf_ptb
from tests.support import RAW_SENTENCES, ROOT, generate_random_unicode, write_text

TEXTS = [
    *RAW_SENTENCES,
    "<s> the <unk> </s>",
    "é" * 450,
    "a\n" + "bread" * 99 + "北" + "sells" * 99,
    "Mr Lee can't pay at 7 1/2",
]
TEXTS += [generate_random_unicode(random.Random(seed)) for seed in range(100)]


def test_manifest_test_vectors_match_the_run_and_reveal_no_path(any_model, tmp_path):
    text = (any_model.export(tmp_path, "onnx") / "manifest.json").read_text()
    manifest = json.loads(text)
    scores = any_model.score([vector["text"] for vector in manifest["test_vectors"]])
    assert [vector["log_prob"] for vector in manifest["test_vectors"]] == pytest.approx(
        [score.log_prob for score in scores], abs=1e-3
    )
    assert [len(vector["ids"]) for vector in manifest["test_vectors"]] == [score.tokens for score in scores]
    assert manifest["tf_ptb_version"] == tf_ptb.__version__
    assert str(tmp_path.parent) not in text


def test_tokenizer_json_gives_the_same_ids_under_the_tokenizers_library(subword_model, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(subword_model.export(tmp_path, "onnx") / "tokenizer.json")).compile()
    for text in TEXTS:
        tokens = subword_model.tokenize(text)
        assert list(tokenizer.encode(text).ids) == list(map(subword_model.vocabulary.tokens.index, tokens)), text


@pytest.mark.skipif("NODE_PATH" not in os.environ, reason="needs NODE_PATH, with onnxruntime-web and re2js")
@pytest.mark.parametrize("run_fixture", ["run", "subword_run", "ptb_run"])
def test_javascript_example_scores_as_python_does(run_fixture, request, tmp_path):
    model = tf_ptb.load(request.getfixturevalue(run_fixture))
    model.export(tmp_path / "runs/small/onnx", "onnx")
    (example,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs/serving.md").read_text(encoding="utf-8"), re.DOTALL)
    # Unassigned code points are left out, since the JavaScript libraries have newer Unicode tables than RE2.
    lines = ["".join(char for char in text.rstrip("\r\n") if unicodedata.category(char) != "Cn") for text in TEXTS]
    write_text(
        tmp_path / "score.mjs", f"{example}for (const line of {json.dumps(lines)}) console.log(await score(line));"
    )
    (tmp_path / "node_modules").symlink_to(os.environ["NODE_PATH"])
    result = subprocess.run([shutil.which("node"), "score.mjs"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = [score.log_prob for score in model.score(["The market fell.", *lines])]
    assert list(map(float, result.stdout.split())) == pytest.approx(expected, abs=1e-3, rel=1e-6)


def test_export_over_a_subword_export_removes_its_tokenizer_json(model, subword_model, tmp_path):
    assert (subword_model.export(tmp_path, "onnx") / "tokenizer.json").exists()
    assert not (model.export(tmp_path, "onnx") / "tokenizer.json").exists()


def test_concurrent_exports_finish_and_ignore_changes_to_network(run, tmp_path):
    model = tf_ptb.load(run)
    model.network.set_parameters([0 * weights for weights in model.network.get_parameters()])
    with ThreadPoolExecutor(2) as executor:
        directories = list(executor.map(lambda name: model.export(tmp_path / name, "onnx"), "ab", timeout=120))
    for directory in directories:
        assert tf_ptb.load(directory).score(["The baker"]) == model.score(["The baker"])
