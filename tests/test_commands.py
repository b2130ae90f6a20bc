"""End-to-end tests of the commands."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tf_ptb
from tests.support import (
    RAW_SENTENCES,
    ROOT,
    build_command_line,
    build_train_command_line,
    make_tiny_config,
    run_command,
    run_command_in_process,
    write_text,
)
from tf_ptb.__main__ import COMMAND_NAMES

SIGPIPE_EXIT_CODE = 128 + signal.SIGPIPE
# Matches TensorFlow in an import profile, but not tf_ptb.utils.tensorflow_setup.
TENSORFLOW_MODULE_PATTERN = re.compile(r"\btensorflow\b")


@pytest.mark.parametrize(
    ("arguments", "expected_substring"),
    [
        (["train", "--hiden_size=3"], "hidden_size"),
        (["train", "--hidden_size=wide"], "--hidden_size"),
        (["train", "--keep_prob=2"], "--keep_prob"),
        (["train", "--flagfile=absent.flags"], "absent.flags"),
        (["train", "book.txt"], "book.txt"),
        (["score"], "RUN"),
        (["score", "no-such-run"], "no-such-run"),
        (["generate", "run", "--temperature=-1"], "--temperature"),
        (["predict", "run", "--top_k=0"], "--top_k"),
        (["export", "run", "--quantize"], "--quantize"),
        (["train", "--epochs=3"], "Use --total_epoch"),
        (["train", "--dropout", "0.5"], "Use --keep_prob: The keep probability of dropout on activations: 1 minus"),
        (["train", "--hidden-size=3"], "Use --hidden_size"),
        (["generate", "run", "It", "was"], "generate run --prompt='It was'"),
        (["suggest", "It was"], "suggest RUN --prompt='It was'"),
        (["score", "run", "It was dark."], "echo 'It was dark.' | python -m tf_ptb.score run"),
        (["rescore", "run", "lists.jsonl"], "--tune=FILE"),
        (["compare"], "RUN..."),
    ],
)
def test_usage_error_prints_one_message_without_importing_tensorflow(arguments, expected_substring):
    result = run_command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    messages = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert result.returncode == 2
    assert result.stdout == ""
    assert len(messages) == 1
    assert expected_substring in messages[0]
    assert not TENSORFLOW_MODULE_PATTERN.search(result.stderr)


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_help_does_not_import_tensorflow(command):
    result = run_command(command, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert result.stdout.startswith(f"usage: python -m tf_ptb.{command}")
    assert not TENSORFLOW_MODULE_PATTERN.search(result.stderr)


def test_train_prints_results_and_progress_without_tensorflow_logs(corpus_path, tmp_path):
    flagfile = write_text(tmp_path / "custom.flags", "\ufeff# A comment.\r\n--num_steps=7\r\n")
    flags = [
        "--hidden_size=9",
        "--model=test",
        f"--flagfile={flagfile}",
        f"--data_path={corpus_path}",
        f"--save_path={tmp_path / 'run'}",
    ]
    conflicting_keras_environment = {"KERAS_BACKEND": "jax", "TF_USE_LEGACY_KERAS": "1"}
    result = run_command("train", *flags, **conflicting_keras_environment)
    metrics = json.loads((tmp_path / "run/results.json").read_text())
    assert f"test perplexity {metrics['test_perplexity']:.2f}\n" in result.stdout
    line_prefixes = {
        line.split()[0] for line in result.stderr.splitlines() if "also occurs in the training" not in line
    }
    assert line_prefixes == {
        "corpus",
        "files",
        "first",
        "vocabulary",
        "model",
        "preset",
        "dropout",
        "device",
        "precision",
        "run",
        "monitor",
        "epoch",
        "Testing",
    }
    assert "\x1b" not in result.stderr
    settings = json.loads((tmp_path / "run/config.json").read_text())["settings"]
    assert settings["hidden_size"] == 9
    assert settings["num_steps"] == 7
    assert settings["tokenizer"] == "subword"


def test_stderr_filter_forwards_tensorflow_errors_including_fatal_ones(run, tmp_path):
    result = run_command(
        "export", run, f"--output={tmp_path}", TF_ENABLE_ONEDNN_OPTS="invalid", TF_XLA_FLAGS="--unknown_flag"
    )
    assert "TF_ENABLE_ONEDNN_OPTS is not set to either" in result.stderr
    assert "--unknown_flag" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs keep TensorFlow's default")
@pytest.mark.parametrize(("variables", "expected"), [({}, "1 True"), ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "0 False")])
def test_onednn_is_enabled_unless_the_user_disables_it(variables, expected):
    script = (
        "from tf_ptb.utils.tensorflow_setup import import_tensorflow; import_tensorflow();"
        "from tensorflow.python.framework.test_util import IsMklEnabled;"
        "import os; print(os.environ['TF_ENABLE_ONEDNN_OPTS'], IsMklEnabled())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment | variables, text=True)
    assert output.strip() == expected


def test_export_rejects_non_tensorflow_keras_backend(run, tmp_path, monkeypatch):
    monkeypatch.setattr("keras.config.backend", lambda: "jax")
    with pytest.raises(tf_ptb.UsageError, match="KERAS_BACKEND"):
        tf_ptb.load(run).export(tmp_path)


def test_score_is_unaffected_by_closed_stderr_and_turkish_locale(ptb_run):
    command_line = ["sh", "-c", '"$@" 2>&-', "sh", *build_command_line("score", ptb_run, "--per_token")]
    environment = os.environ | {"LC_ALL": "tr_TR.UTF-8"}
    output = subprocess.check_output(command_line, input="It is Italy.", cwd=ROOT, env=environment, text=True)
    assert [token for token, _ in json.loads(output)["token_log_probs"]] == ["it", "is", "italy", "<eos>"]


def test_train_saves_checkpoint_and_exits_on_broken_pipe(corpus_path, tmp_path):
    command_line = build_train_command_line(make_tiny_config(corpus_path, tmp_path, total_epoch=1000))
    with subprocess.Popen(command_line, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        # This notice is the last message before the first step.
        assert any("of the test split also occurs" in message for message in process.stderr)
        process.stderr.close()
        assert process.wait(timeout=60) == SIGPIPE_EXIT_CODE
    assert any(tmp_path.glob("checkpoints/*.npz"))


def test_loading_many_models_logs_no_retracing_warning(run, caplog):
    for _ in range(6):
        assert tf_ptb.load(run).predict()
    assert caplog.records == []


def test_score_matches_api_in_c_locale(run, model):
    text = "\ufeff" + "\r\n\r\n".join(RAW_SENTENCES)
    result = run_command("score", run, "--per_token", stdin=text, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.stderr == ""
    assert [record["line"] for record in records] == [1, 3, 5, 7]
    assert [record["text"] for record in records] == RAW_SENTENCES
    for record, score in zip(records, model.score(RAW_SENTENCES), strict=True):
        assert record["log_prob"] == pytest.approx(score.log_prob, rel=1e-5)
        assert sum(log_prob for _, log_prob in record["token_log_probs"]) == pytest.approx(score.log_prob, rel=1e-5)


def test_score_streams_results_and_exits_silently_on_broken_pipe(run):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(build_command_line("score", run), cwd=ROOT, encoding="utf-8", **pipes) as process:
        for line in RAW_SENTENCES[:2]:
            print(line, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["text"] == line
        process.stdout.close()
        print("one more", file=process.stdin, flush=True)
        assert process.wait(timeout=60) == SIGPIPE_EXIT_CODE
        assert process.stderr.read() == ""


def test_evaluate_reproduces_stored_test_perplexity(run):
    expected = json.loads((run / "results.json").read_text())["test_perplexity"]
    actual = float(run_command_in_process("evaluate", run).stdout.split()[1])
    assert actual == pytest.approx(expected, rel=1e-4)


def test_predict_and_generate_match_api_and_report_out_of_vocabulary_words(run, model):
    prompt = "Xanthippe sells"
    expected_warning = "Out of vocabulary, encoded as <unk>: Xanthippe\n"

    predict_result = run_command_in_process("predict", run, f"--prompt={prompt}", "--top_k=3")
    printed_tokens = [line.split("\t")[0] for line in predict_result.stdout.splitlines()]
    assert printed_tokens == [token for token, _ in model.predict(prompt, 3)]
    assert predict_result.stderr == expected_warning

    generate_result = run_command_in_process("generate", run, f"--prompt={prompt}", "--seed=5", "--max_tokens=20")
    assert generate_result.stdout == model.generate(prompt, seed=5, max_tokens=20) + "\n"
    assert generate_result.stderr == expected_warning


def test_generate_prints_one_line_per_sample_and_reports_out_of_vocabulary_characters(subword_run):
    result = run_command_in_process("generate", subword_run, "--prompt=Q", r"--stop=\n", "--num_samples=4")
    assert result.stdout.count("\n") == 4
    assert result.stderr == "Out of vocabulary, encoded as bytes: Q\n"


def test_export_writes_to_output_directory(run, tmp_path):
    output_directory = tmp_path / "export"
    assert run_command_in_process("export", run, f"--output={output_directory}").stdout == f"{output_directory}\n"
    assert (output_directory / "saved_model.pb").stat().st_size > 0


def test_top_level_command_lists_and_runs_commands_and_prints_version(run):
    def run_top_level(*arguments):
        return subprocess.run([sys.executable, "-m", "tf_ptb", *arguments], capture_output=True, text=True, cwd=ROOT)

    assert re.findall(r"(?m)^  (\w+) ", run_top_level().stdout) == list(COMMAND_NAMES)
    assert run_top_level("--version").stdout == f"tf-ptb {tf_ptb.__version__}\n"
    assert json.loads((run / "config.json").read_text())["tf_ptb_version"] == tf_ptb.__version__
    assert run_top_level("predict", run).stdout == run_command_in_process("predict", run).stdout
    assert run_top_level("help", "score").stdout.startswith("usage: tf-ptb score RUN [FILE]")
    misspelled = run_top_level("scroe")
    assert (misspelled.returncode, misspelled.stderr) == (2, "error: Unknown command 'scroe'. Try: score.\n")


def test_train_help_has_groups_an_example_and_the_defaults_of_minutes():
    help_text = " ".join(run_command_in_process("train", "--help").stdout.split())
    for expected in ("example:", "Architecture: --cell", "Default: sgd; with --minutes, muon.", "Default: 200; with"):
        assert expected in help_text


def test_evaluate_prints_json_for_the_validation_split(run, corpus_path):
    metrics = json.loads(run_command_in_process("evaluate", run, "--split=valid", "--format=json").stdout)
    results = json.loads((run / "results.json").read_text())
    assert metrics["perplexity"] == pytest.approx(results["valid_perplexity"], rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(results["valid_bits_per_byte"], rel=1e-4)
    assert "Pass either it" in run_command_in_process("evaluate", run, corpus_path, "--split=valid").stderr


def test_compare_ranks_runs_of_different_tokenizers_and_lists_differing_settings(run, subword_run):
    output = run_command_in_process("compare", run, subword_run, "--format=json").stdout
    best, worst = map(json.loads, output.splitlines())
    assert best["bits_per_byte"] < worst["bits_per_byte"]
    for summary in (best, worst):
        results = json.loads(Path(summary["run"], "results.json").read_text())
        assert summary["bits_per_byte"] == pytest.approx(results["test_bits_per_byte"], rel=1e-4)
        assert 0 < summary["training_seconds"] < results["seconds"]
        assert {"tokenizer", "hidden_size"} <= summary["settings"].keys()
        assert "batch_size" not in summary["settings"]
    table = run_command_in_process("compare", run, subword_run).stdout
    assert table.splitlines()[0].split() == ["run", best["run"], worst["run"]]


def test_compare_rejects_different_test_splits_unless_it_gets_a_text(run, ptb_run, model, corpus_path):
    assert "have different test splits" in run_command_in_process("compare", run, ptb_run).stderr
    result = run_command_in_process("compare", run, ptb_run, f"--data_path={corpus_path}")
    assert f"{model.evaluate(corpus_path).bits_per_byte:.4f}" in result.stdout
    assert "discard case and punctuation" in result.stderr
    assert f"{run} was trained on" in result.stderr
