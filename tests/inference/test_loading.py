"""Loading runs and exports without TensorFlow, and using a loaded model as an ordinary Python object."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tf_ptb
from tests.support import (
    RAW_SENTENCES,
    ROOT,
    generate_corpus_text,
    make_tiny_config,
    snapshot_directory,
    train_without_export,
    write_text,
)
from tf_ptb import Config, UsageError
from tf_ptb.export import run_files
from tf_ptb.inference import graph_store

BLOCK_TENSORFLOW = "import sys; sys.modules.update(tensorflow=None, keras=None, onnx=None)\n"


def run_without_tensorflow(program, *arguments):
    command = [sys.executable, "-c", BLOCK_TENSORFLOW + program, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_log_probs(model):
    return [score.log_prob for score in model.score(RAW_SENTENCES)]


@pytest.fixture
def forbid_conversion(monkeypatch):
    monkeypatch.setattr(run_files, "load_keras_model", lambda *_: pytest.fail("The run was converted."))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/tf_ptb/graphs"


def test_every_inference_command_works_on_run_and_export_without_tensorflow(any_run, any_model, tmp_path):
    text_path = write_text(tmp_path / "text.txt", generate_corpus_text(5))
    program = """
import contextlib, runpy
directory, text_path = sys.argv[1:]
commands = [("score", text_path), ("evaluate", text_path), ("predict",), ("suggest",), ("generate", "--seed=1")]
for name, *flags in commands:
    sys.argv = [name, directory, *flags]
    try:
        runpy.run_module(f"tf_ptb.{name}", run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 0
"""
    output = run_without_tensorflow(program, any_run, text_path)
    assert json.loads(output.splitlines()[0])["log_prob"] == any_model.score(generate_corpus_text(5))[0].log_prob
    assert run_without_tensorflow(program, any_model.export(tmp_path / "onnx", "onnx"), text_path) == output


def test_telemetry_is_disabled_before_onnx_runtime_is_imported(run):
    program = """
import os
def record_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(record_import)
import tf_ptb
tf_ptb.load(sys.argv[1])
"""
    assert run_without_tensorflow(program, run) == "1\n"


def test_model_and_state_survive_pickling_without_the_run_directory(any_run, any_model, tmp_path):
    run_copy = shutil.copytree(any_run, tmp_path / "run")
    model = tf_ptb.load(run_copy)
    model.suggest("The")
    payload = pickle.dumps((model, model.start("Zoë")))
    shutil.rmtree(run_copy)
    restored_model, state = pickle.loads(payload)
    assert restored_model.score(RAW_SENTENCES, state) == any_model.score(RAW_SENTENCES, "Zoë")
    assert restored_model.suggest("The") == any_model.suggest("The")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_scores_and_exits_normally(run):
    program = """
import os, tf_ptb
model = tf_ptb.load(sys.argv[1])
lines = [f"the bread {index}" for index in range(999)]
expected = model.score(lines)
if os.fork() == 0:
    sys.exit(model.score(lines) != expected)
print(os.wait()[1], model.score(lines) == expected)
"""
    assert run_without_tensorflow(program, run) == "0 True\n"


def test_concurrent_threads_get_the_results_of_sequential_calls(any_run, any_model):
    def use_model(model, seed):
        text = generate_corpus_text(3, seed)
        return model.score(text, per_word=True), model.suggest(text + "Zo"), model.generate(text, seed=seed)

    shared_model = tf_ptb.load(any_run)
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(use_model, [shared_model] * 32, range(32)))
    assert actual == [use_model(any_model, seed) for seed in range(32)]


def test_state_of_another_model_of_the_same_size_is_rejected(corpus_path, model, tmp_path):
    train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=1))
    state = tf_ptb.load(tmp_path).start("Zoë")
    assert state.hidden_state.shape == model.start().hidden_state.shape
    with pytest.raises(UsageError, match="another model"):
        model.score(["sells"], state)
    with pytest.raises(UsageError, match="another model"):
        model.extend(state, ["sells"])


def test_old_run_is_converted_once_into_the_cache_and_left_unchanged(empty_cache, request):
    run = ROOT / "tests/fixtures/format_5/run"
    files = snapshot_directory(run)
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: get_log_probs(tf_ptb.load(run)), range(2))
    assert sorted(path.suffix for path in empty_cache.iterdir()) == [".onnx", ".weights"]
    request.getfixturevalue("forbid_conversion")
    assert get_log_probs(tf_ptb.load(run)) == first == second
    assert snapshot_directory(run) == files


def test_old_run_loads_when_the_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(write_text(tmp_path / "file", "")))
    assert tf_ptb.load(ROOT / "tests/fixtures/format_4/run").score("a")[0].log_prob < 0


def test_stale_or_corrupt_graph_is_never_used(corpus_path, model, run, tmp_path, empty_cache):
    other_run = Path(train_without_export(make_tiny_config(corpus_path, tmp_path / "other", max_steps=1)).save_path)
    shutil.copy(run / "model.keras", other_run)
    assert get_log_probs(tf_ptb.load(other_run)) == get_log_probs(model)

    (weights_path,) = empty_cache.glob("*.weights")
    weights_path.write_bytes(bytes(8) + weights_path.read_bytes()[8:])
    assert get_log_probs(tf_ptb.load(other_run)) == get_log_probs(model)


@pytest.mark.parametrize("function_name", ["write_graph", "remove_other_graphs"])
def test_crash_while_saving_leaves_a_matching_graph(corpus_path, tmp_path, monkeypatch, function_name, request):
    config = make_tiny_config(corpus_path, tmp_path, max_steps=2)
    old_perplexity = train_without_export(config).test_perplexity
    original_function = getattr(graph_store, function_name)

    def crash_after_call(*arguments):
        original_function(*arguments)
        raise RuntimeError("crash")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        patch.setattr(graph_store, function_name, crash_after_call)
        train_without_export(config.replace(max_steps=60))
    request.getfixturevalue("forbid_conversion")
    perplexity = tf_ptb.load(tmp_path).perplexity()
    new_perplexity = train_without_export(config.replace(max_steps=60)).test_perplexity
    assert new_perplexity < 0.9 * old_perplexity
    assert perplexity == pytest.approx(old_perplexity if function_name == "write_graph" else new_perplexity, rel=1e-5)
    assert len(list(tmp_path.glob("graphs/*"))) == 2


def test_resumed_run_names_its_stale_export_and_invalidates_a_loaded_network(corpus_path, tmp_path, capsys):
    train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=2))
    old_model = tf_ptb.load(tmp_path)
    tf_ptb.load(tmp_path).export(format="onnx")
    train_without_export(Config(save_path=tmp_path), quiet=False)
    assert "stale" not in capsys.readouterr().err.replace(str(tmp_path), "")
    train_without_export(Config(save_path=tmp_path, max_steps=60), quiet=False)
    assert capsys.readouterr().err.count(f"{tmp_path / 'onnx'} is stale") == 1
    with pytest.raises(UsageError, match="changed since this model was loaded"):
        old_model.export()


def test_export_writes_into_the_run_after_the_working_directory_changes(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    model = tf_ptb.load("run")
    monkeypatch.chdir(tmp_path / "run/checkpoints")
    assert model.export(format="onnx") == tmp_path / "run/onnx"
    assert (tmp_path / "run/onnx/model.onnx").is_file()


def test_export_rejects_mismatched_files_and_features_that_need_the_run(model, tmp_path):
    export = model.export(tmp_path / "onnx", "onnx")
    exported_model = tf_ptb.load(export)
    for use_run in (exported_model.evaluate, exported_model.export, lambda: exported_model.network):
        with pytest.raises(UsageError, match="load its run directory"):
            use_run()
    reversed_vocabulary = "\n".join(reversed(model.vocabulary.tokens))
    corruptions = {"vocab.txt": "does not match", "manifest.json": "missing or corrupt", "model.onnx": "or corrupt"}
    for name, message in corruptions.items():
        corrupt_export = shutil.copytree(export, tmp_path / name)
        write_text(corrupt_export / name, reversed_vocabulary)
        with pytest.raises(UsageError, match=message):
            tf_ptb.load(corrupt_export)
