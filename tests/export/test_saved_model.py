import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tf_ptb
from tests.support import (
    RAW_SENTENCES,
    generate_from_saved_model,
    generate_random_unicode,
    normalize_reference,
    snapshot_directory,
    write_text,
)

# Prints the SavedModel's perplexity, and the maximum difference between its log-probabilities and model.keras's.
STANDALONE_EVALUATION_SCRIPT = """
import json, sys
import tensorflow as tf

run_directory, text_path = sys.argv[1:]
tokens = open(run_directory + "/vocab.txt", encoding="utf-8").read().split()
token_ids = {token: token_id for token_id, token in enumerate(tokens)}
ids = tf.constant([[token_ids[word] for word in open(text_path).read().replace("\\n", " <eos> ").split()]])
saved_model = tf.saved_model.load(run_directory + "/saved_model")
state = saved_model.signatures["initial_state"](batch_size=tf.constant(1))["state"]
total_nll = 0.0
window_length = 997
for start in range(0, ids.shape[1] - 1, window_length):
    window = ids[:, start : start + window_length + 1]
    outputs = saved_model.signatures["step"](ids=window[:, :-1], state=state)
    state = outputs["state"]
    total_nll -= float(tf.reduce_sum(tf.gather(outputs["log_probs"], window[:, 1:], batch_dims=2)))

# The Keras model is stateful, so two consecutive calls must match one call of the step signature.
keras_model = tf.keras.models.load_model(run_directory + "/model.keras")
keras_model(window[:, :2])
keras_log_probs = tf.nn.log_softmax(keras_model(window[:, 2:5]))
step_log_probs = saved_model.signatures["step"](ids=window[:, :5], state=tf.zeros_like(state))["log_probs"][:, 2:]
assert "tf_ptb" not in sys.modules
perplexity = float(tf.exp(total_nll / (ids.shape[1] - 1)))
print(json.dumps([perplexity, float(tf.reduce_max(abs(keras_log_probs - step_log_probs)))]))
"""


@pytest.fixture(scope="module")
def saved_model(run):
    return tf.saved_model.load(str(run / "saved_model"))


def test_saved_model_reproduces_reported_perplexity_without_tf_ptb_or_bfloat16(ptb_run):
    text_path = Path(os.environ["XDG_CACHE_HOME"], "tf_ptb/ptb/ptb.test.txt")
    command = [sys.executable, "-c", STANDALONE_EVALUATION_SCRIPT, ptb_run, text_path]
    output = subprocess.check_output(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    perplexity, keras_difference = json.loads(output)
    assert perplexity == pytest.approx(json.loads((ptb_run / "results.json").read_text())["test_perplexity"], rel=5e-5)
    assert keras_difference < 1e-4


def test_saved_model_cli_runs_default_signature(run, model, tmp_path):
    command = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli", "run", f"--dir={run / 'saved_model'}"]
    command += ["--tag_set=serve", "--signature_def=serving_default", f"--outdir={tmp_path}"]
    subprocess.run([*command, "--input_exprs=text=['The baker sells.']"], check=True, capture_output=True)
    assert np.load(tmp_path / "log_prob.npy") == pytest.approx([model.score("The baker sells.")[0].log_prob], rel=1e-5)


@pytest.mark.parametrize("fixture_name", ["run", "subword_run", "ptb_run"])
def test_default_signature_matches_python_api_scores(fixture_name, request):
    run_directory = request.getfixturevalue(fixture_name)
    saved_model = tf.saved_model.load(str(run_directory / "saved_model"))
    outputs = saved_model.signatures["serving_default"](text=tf.constant(RAW_SENTENCES))
    expected_scores = tf_ptb.load(run_directory).score(RAW_SENTENCES)
    assert outputs.keys() == {"log_prob", "tokens", "unknown", "perplexity", "spelling_log_prob", "bits_per_byte"}
    for field_name, values in outputs.items():
        assert values.numpy() == pytest.approx([getattr(score, field_name) for score in expected_scores], rel=1e-5)
    assert saved_model.signatures["serving_default"](text=tf.constant([], tf.string))["log_prob"].shape == [0]


def test_tokenizer_signatures_match_python_api_and_round_trip_any_text(subword_run, subword_model):
    texts = [normalize_reference(generate_random_unicode(random.Random(seed))) for seed in range(50)]
    signatures = tf.saved_model.load(str(subword_run / "saved_model")).signatures
    outputs = signatures["tokenize"](text=tf.constant(texts))
    assert [text.decode() for text in signatures["detokenize"](ids=outputs["ids"])["text"].numpy()] == texts
    for text, tokens, length in zip(texts, outputs["tokens"].numpy(), outputs["lengths"], strict=True):
        assert [token.decode() for token in tokens[:length]] == subword_model.tokenize(text)
        assert subword_model.detokenize(subword_model.tokenize(text)) == text


def test_predict_and_generate_signatures_match_python_api(saved_model, model):
    prompts = ["", *RAW_SENTENCES]
    outputs = saved_model.signatures["predict"](prompt=tf.constant(prompts))
    for prompt, tokens, probabilities in zip(prompts, outputs["tokens"].numpy(), outputs["probabilities"], strict=True):
        predictions = dict(zip((token.decode() for token in tokens), probabilities.numpy(), strict=True))
        assert predictions == pytest.approx(dict(model.predict(prompt)), rel=1e-4)
    top_2_outputs = saved_model.signatures["predict_with"](prompt=tf.constant(prompts), top_k=tf.constant(2))
    np.testing.assert_array_equal(top_2_outputs["tokens"], outputs["tokens"][:, :2])

    for options in ({"max_tokens": 9, "beam_size": 3}, {"max_tokens": 9, "temperature": 0.0}):
        expected_texts = [model.generate(prompt, **options) for prompt in prompts]
        assert generate_from_saved_model(saved_model, prompts, **options) == expected_texts
    seeded_texts = generate_from_saved_model(saved_model, [""], seed=7)
    assert generate_from_saved_model(saved_model, [""], seed=7) == seeded_texts
    assert generate_from_saved_model(saved_model, [""], seed=8) != seeded_texts
    first_text, second_text = (saved_model.signatures["generate"](prompt=tf.constant([""]))["text"] for _ in range(2))
    assert first_text != second_text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1.0}, "temperature must be at least 0"),
        ({"max_tokens": 1300, "beam_size": 4096}, "max_tokens"),
    ],
)
def test_generate_signature_rejects_out_of_range_options(saved_model, options, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        generate_from_saved_model(saved_model, [""], **options)


def test_signatures_accept_empty_inputs_and_reject_negative_ids(saved_model, model):
    assert generate_from_saved_model(saved_model, tf.zeros([0], tf.string), beam_size=2) == []
    assert generate_from_saved_model(saved_model, tf.zeros([0], tf.string)) == []
    state = tf.ones([1, model.network.state_size])
    outputs = saved_model.signatures["step"](ids=tf.zeros([1, 0], tf.int32), state=state)
    assert outputs["log_probs"].shape == [1, 0, len(model.vocabulary)]
    assert outputs["state"].numpy().all()
    with pytest.raises(tf.errors.InvalidArgumentError):
        saved_model.signatures["step"](ids=tf.constant([[-1]]), state=state)


def test_export_to_working_directory_preserves_user_files_and_omits_global_seed(run, model, tmp_path, monkeypatch):
    output_directory = shutil.copytree(run / "saved_model", tmp_path / "export")
    monkeypatch.chdir(output_directory)
    user_paths = [
        write_text(output_directory / name, "user data") for name in ("assets/notes", "variables/notes", "notes")
    ]
    tf.random.set_seed(1)
    try:
        model.export(".")
    finally:
        tf.random.set_seed(None)
    assert Path.cwd().samefile(output_directory)
    assert [path.read_text() for path in user_paths] == ["user data"] * 3
    (meta_graph,) = SavedModel.FromString(Path("saved_model.pb").read_bytes()).meta_graphs
    random_nodes = [
        node
        for function in meta_graph.graph_def.library.function
        for node in function.node_def
        if node.op == "RandomUniformInt"
    ]
    assert {node.attr["seed"].i + node.attr["seed2"].i for node in random_nodes} == {0}


def test_export_rejects_third_party_saved_model_and_unloadable_paths(model, tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    original_snapshot = snapshot_directory(tmp_path)
    expected_messages = {tmp_path: "other files", tmp_path / "lr[0.5]/1": "cannot load", "gs://a/b": "local"}
    for output_path, message in expected_messages.items():
        with pytest.raises(tf_ptb.UsageError, match=message):
            model.export(output_path)
    assert snapshot_directory(tmp_path) == original_snapshot


def test_saved_model_stores_each_weight_once_without_xla_bfloat16_or_training_state(run, model):
    (meta_graph,) = SavedModel.FromString((run / "saved_model/saved_model.pb").read_bytes()).meta_graphs
    graph_text = str(meta_graph.graph_def)
    assert "MatMul" in graph_text
    assert not any(name in graph_text for name in ("_XlaMustCompile", "DT_BFLOAT16", "Cudnn", "PyFunc"))
    stored_variables = tf.train.list_variables(str(run / "saved_model/variables/variables"))
    stored_shapes = [shape for _, shape in stored_variables if shape]
    assert sorted(stored_shapes) == sorted(list(parameter.variable.shape) for parameter in model.network.parameters)


def test_invalid_utf8_does_not_affect_the_other_lines_of_a_batch(saved_model, model):
    outputs = saved_model.signatures["serving_default"](text=tf.constant(["e\u0301".encode(), b"a\xff"]))
    expected = [score.log_prob for score in model.score(["é", "a\ufffd"])]
    np.testing.assert_allclose(outputs["log_prob"], expected, atol=1e-3)
