"""Tests of the TensorBoard event files."""

import html
import json

import pytest
import tensorflow as tf
from tensorboard import plugin_util
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.backend_context import _sort_and_reduce_to_hparams_limit
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tf_ptb import Config
from tf_ptb.training.reporting.summaries import TensorBoardLogger, format_code_block


def read_events_by_tag(log_directory):
    accumulator = EventAccumulator(str(log_directory))
    accumulator.Reload()
    return {tag: accumulator.Tensors(tag) for tag in accumulator.Tags()["tensors"]}


def log_and_read_hparams(parent_directory):
    """Logs the default config for the run directory `parent_directory / "run"` and returns the HParams records."""
    TensorBoardLogger(parent_directory / "run/tensorboard", Config(), {}).close()
    (path,) = parent_directory.rglob("events.*")
    events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(path))]
    return [
        HParamsPluginData.FromString(value.metadata.plugin_data.content)
        for event in events
        for value in event.summary.value
    ]


def test_logger_writes_all_summaries_and_matches_metrics_jsonl(run, model):
    log_directory = run / "tensorboard"
    epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for split in ("train", "valid"):
        events = read_events_by_tag(log_directory / split)["perplexity"]
        perplexity_by_step = {event.step: float(tf.make_ndarray(event.tensor_proto)) for event in events}
        assert perplexity_by_step == pytest.approx({epoch["step"]: epoch[f"{split}_perplexity"] for epoch in epochs})

    expected_tags = {"loss", "learning_rate", "gradient/norm", "gradient/share_clipped", "words_per_second", "sample"}
    expected_tags |= {"weights/embedding", "weights/layer_2/recurrent_kernel"}
    assert expected_tags <= read_events_by_tag(log_directory / "train").keys()
    assert "_hparams_/session_start_info" in read_events_by_tag(log_directory)

    assert (log_directory / "labels.tsv").read_text(encoding="utf-8").splitlines() == model.vocabulary.tokens
    embeddings = tf.train.load_variable(str(log_directory), "embedding/.ATTRIBUTES/VARIABLE_VALUE")
    assert (embeddings == model.network.get_parameters()[0]).all()


def test_format_code_block_escapes_markdown_and_html():
    text = "<unk> *a* [b](c) <img src=x> &amp;\n```\n# d"
    rendered = plugin_util.markdown_to_safe_html(format_code_block(text))
    assert html.unescape(rendered.removeprefix("<pre><code>").removesuffix("\n</code></pre>")) == text
    assert "<img" not in rendered


def test_perplexity_tag_sorts_first(run):
    tags = sorted(
        tag for run_name in (".", "train", "valid") for tag in read_events_by_tag(run / "tensorboard" / run_name)
    )
    assert next(tag for tag in tags if not tag.startswith("_hparams_")).endswith("/perplexity")
    assert {"bits_per_byte", "final/test_bits_per_byte"} <= set(tags)


def test_hparams_table_has_typed_columns_and_separate_rows_for_runs_with_same_name(tmp_path):
    hparams_config, first_trial = log_and_read_hparams(tmp_path / "x")
    _, second_trial = log_and_read_hparams(tmp_path / "y")
    assert first_trial.session_start_info.group_name != second_trial.session_start_info.group_name

    experiment = hparams_config.experiment
    columns = experiment.hparam_infos
    assert [column.name for column in columns[:3]] == ["model", "cell", "hidden_size"]
    assert all(column.type for column in columns if column.WhichOneof("domain"))
    assert columns[2].domain_interval.max_value == 16_384
    _sort_and_reduce_to_hparams_limit(experiment)  # TensorBoard's server applies this sort.
    assert {"model", "hidden_size", "num_layers"} <= {column.name for column in experiment.hparam_infos[:6]}
