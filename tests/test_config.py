"""Tests the configuration's presets, precedence, field policies, validation and flagfiles."""

import pickle
from pathlib import Path

import pytest

from tests.support import ROOT, write_text
from tf_ptb import Config, UsageError
from tf_ptb.config import Decoding, field_specs, flagfiles, presets
from tf_ptb.config.field_specs import FineTuning
from tf_ptb.config.schema import DerivedLayers
from tf_ptb.utils import paths

CONFIG_SPECS = field_specs.get_field_specs(Config)
PUBLISHED_FIELDS = [
    "hidden_size",
    "num_steps",
    "init_scale",
    "keep_prob",
    "max_grad_norm",
    "lr_decay",
    "max_epoch",
    "total_epoch",
]
# The fields that enable a feature that the 2014 paper does not use.
EXTENSION_FIELDS = [
    "embedding_size",
    "tie_weights",
    "adaptive_softmax",
    "unigram_bias",
    "svd_embedding",
    "average_weights",
    "activation_penalty",
    "weight_decay",
    "tuned_for_tokens",
    "hide_rare_words",
]


def select_field_names(predicate):
    """Returns the names of the Config fields whose FieldSpec satisfies `predicate`."""
    return {name for name, (_, spec) in CONFIG_SPECS.items() if predicate(spec)}


@pytest.mark.parametrize(
    ("preset", "published_values"),
    [
        ("small", [200, 20, 0.1, 1.0, 5, 0.5, 4, 13]),
        ("medium", [650, 35, 0.05, 0.5, 5, 0.8, 6, 39]),
        ("large", [1500, 35, 0.04, 0.35, 10, 1 / 1.15, 14, 55]),
    ],
)
def test_2014_presets_match_published_hyperparameters(preset, published_values):
    config = Config(model=preset)
    assert [getattr(config, name) for name in PUBLISHED_FIELDS] == pytest.approx(published_values)
    assert (config.num_layers, config.batch_size, config.learning_rate, config.vocab_size) == (2, 20, 1, 10_000)
    assert not any(getattr(config, name) for name in EXTENSION_FIELDS)
    assert (config.keep_words, config.optimizer, config.schedule) == (1, "sgd", "staircase")


def test_default_learning_rate_follows_optimizer_for_any_preset_and_cell():
    assert Config(model="quick").learning_rate < 0.1
    assert Config(model="quick", cell="gru").learning_rate == Config(model="quick").learning_rate
    assert Config(optimizer="adamw", cell="gru").learning_rate < 0.1
    assert Config(model="quick", optimizer="sgd", cell="gru").learning_rate == Config(cell="gru").learning_rate


def test_precedence_is_preset_then_cell_defaults_then_overrides():
    assert Config(cell="rnn").learning_rate < Config().learning_rate
    assert Config(cell="rnn", learning_rate=1).learning_rate == 1


def test_replace_keeps_overrides_and_resolves_other_fields_from_new_preset():
    config = Config(hidden_size=7).replace(model="medium")
    assert (config.hidden_size, config.num_steps) == (7, 35)


def test_precedence_is_preset_then_run_then_corpus_then_plan_then_overrides():
    assert Config(model="quick").batch_size == 48
    config = Config(model="quick", layers=DerivedLayers(run={"batch_size": 1}))
    assert config.batch_size == 1
    config = config.apply_corpus_defaults(batch_size=2)
    assert config.batch_size == 2
    config = config.apply_plan(batch_size=3)
    assert config.batch_size == 3
    assert config.replace(batch_size=4).batch_size == 4


def test_precedence_is_independent_of_order_in_which_layers_are_applied():
    assert Config().apply_plan(batch_size=3).apply_corpus_defaults(batch_size=2).batch_size == 3
    assert Config(batch_size=4).apply_plan(batch_size=3).apply_corpus_defaults(batch_size=2).batch_size == 4


def test_overrides_contain_only_user_flags_and_replace_keeps_derived_layers():
    config = Config(model="quick", layers=DerivedLayers(run={"seed": 1}))
    config = config.apply_corpus_defaults(reset_at_lines=True).apply_plan(hidden_size=32).replace(num_steps=7)
    assert config.overrides == {"model": "quick", "num_steps": 7}
    assert (config.seed, config.reset_at_lines, config.hidden_size, config.num_steps) == (1, True, 32, 7)


def test_tokenizer_auto_does_not_override_run_or_corpus_layer():
    assert Config(tokenizer="auto", layers=DerivedLayers(run={"tokenizer": "ptb"})).tokenizer == "ptb"
    assert Config(tokenizer="auto").apply_corpus_defaults(tokenizer="subword").tokenizer == "subword"


def test_pickle_round_trip_preserves_fields_overrides_and_layers():
    config = Config(hidden_size=7, data_path=Path("corpus.txt"), layers=DerivedLayers(run={"seed": 1}))
    config = config.apply_corpus_defaults(reset_at_lines=True).apply_plan(batch_size=3)
    restored = pickle.loads(pickle.dumps(config))
    assert restored == config
    assert restored.overrides == config.overrides
    assert restored.layers == config.layers
    assert restored.replace(model="medium") == config.replace(model="medium")


def test_mutable_on_resume_policy_matches_expected_fields():
    assert select_field_names(lambda spec: spec.mutable_on_resume) == {
        "checkpoint_seconds",
        "data_path",
        "encoding",
        "learning_rate",
        "max_steps",
        "precision",
        "save_path",
        "test_each_epoch",
        "text_field",
        "total_epoch",
    }


def test_fine_tuning_fixes_architecture_and_tokenization_fields():
    assert select_field_names(lambda spec: spec.fine_tuning is FineTuning.FIXED) == {
        "adaptive_softmax",
        "cell",
        "embedding_size",
        "gate_outputs",
        "hidden_size",
        "num_layers",
        "text_normalization",
        "tie_weights",
        "tokenizer",
        "vocab_size",
    }


def test_fine_tuning_ignores_run_specific_fields():
    assert select_field_names(lambda spec: spec.fine_tuning is FineTuning.IGNORED) == {
        "checkpoint_seconds",
        "data_path",
        "encoding",
        "init_from",
        "max_steps",
        "minutes",
        "model",
        "permute_segments",
        "precision",
        "save_path",
        "schedule_history",
        "seed",
        "shuffle_lines",
        "split",
        "test_each_epoch",
        "text_field",
        "utterance_ids",
        "vocab_file",
    }


def test_per_worker_policy_matches_expected_fields():
    assert select_field_names(lambda spec: spec.per_worker) == {
        "checkpoint_seconds",
        "data_path",
        "encoding",
        "init_from",
        "save_path",
        "test_each_epoch",
        "vocab_file",
    }


def test_path_policy_matches_expected_fields():
    assert select_field_names(lambda spec: spec.is_path) == {"data_path", "init_from", "save_path", "vocab_file"}


@pytest.mark.parametrize(
    ("config_class", "name", "value"),
    [
        (Config, "model", "../small"),
        (Config, "hidden_size", 0),
        (Config, "hidden_size", 2.5),
        (Config, "hidden_size", None),
        (Config, "keep_prob", 0),
        (Config, "learning_rate", float("nan")),
        (Config, "vocab_size", 10**7),
        (Decoding, "temperature", -1),
        (Decoding, "top_p", 1.5),
        (Decoding, "beam_size", 10**6),
    ],
)
def test_invalid_value_raises_error_that_names_flag(config_class, name, value):
    with pytest.raises(UsageError, match=f"--{name}="):
        config_class(**{name: value})


def test_beam_search_rejects_sampling_options():
    with pytest.raises(UsageError, match="--temperature"):
        Decoding(beam_size=3, temperature=0.5)


def test_preset_and_user_flagfiles_are_parsed_identically(tmp_path, monkeypatch):
    flag_lines = "# A comment.\r\n--tie_weights=false\r\n --nounigram_bias\r\n--data_path=café.txt\r\n"
    user_flagfile = write_text(tmp_path / "user.flags", "\N{BYTE ORDER MARK}" + flag_lines)
    _, values = flagfiles.parse_flags(["--flagfile", str(user_flagfile)], CONFIG_SPECS)
    assert values == {"tie_weights": False, "unigram_bias": False, "data_path": "café.txt"}

    for name in ("small", "cell_lstm"):
        write_text(tmp_path / f"{name}.flags", f"--flagfile={ROOT}/flags/quick.flags\n" + flag_lines)
    monkeypatch.setattr(presets, "_FLAGS_DIRECTORY", tmp_path)
    assert values.items() <= field_specs.to_dict(Config()).items()


def test_flagfile_that_includes_itself_is_rejected(tmp_path):
    path = tmp_path / "recursive.flags"
    write_text(path, f"--flagfile={path}")
    with pytest.raises(UsageError, match="includes itself"):
        flagfiles.parse_flags([f"--flagfile={path}"], {})


@pytest.mark.parametrize("name", ["save_path", "init_from", "data_path"])
@pytest.mark.parametrize("url", ["gs://bucket/run", "file:///run", Path("s3://bucket")])
def test_path_field_rejects_url(name, url):
    with pytest.raises(UsageError, match="local paths only"):
        Config(**{name: url})


def test_quote_for_shell_uses_platform_quoting_and_config_accepts_windows_path(monkeypatch):
    assert paths.quote_for_shell("my runs/a") == "'my runs/a'"
    monkeypatch.setattr(paths, "_ON_WINDOWS", True)
    assert paths.quote_for_shell(r"C:\runs\a") == r"C:\runs\a"
    assert paths.quote_for_shell(r"R&D\my run") == r'"R&D\my run"'
    assert Config(save_path=r"C:\runs\a").save_path
