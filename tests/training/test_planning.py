"""Tests the scaling rule behind --minutes and the rescalable presets."""

import random

import numpy as np
import pytest

from tf_ptb import Config
from tf_ptb.config.field_specs import get_field_specs
from tf_ptb.model.shapes import count_macs_per_token
from tf_ptb.text.corpus import load_corpus
from tf_ptb.training.budget.planning import Planner, get_max_epochs

TIMED_CONFIG = Config(minutes=1, tokenizer="subword")
PTB_TOKEN_COUNT = 929_589


def sample_zipf_counts(token_count, vocab_size=2000):
    """Returns the token frequencies, [vocab_size], of a corpus with a Zipf distribution."""
    weights = 1 / np.arange(1, vocab_size + 1)
    return np.random.default_rng(0).multinomial(token_count, weights / weights.sum())


def count_run_macs(config, token_counts):
    return count_macs_per_token(config, token_counts) * token_counts.sum() * config.total_epoch


def plan_config(token_counts, budget_macs, **overrides):
    return Planner(token_counts).plan_for_budget(TIMED_CONFIG.replace(**overrides), budget_macs)


def test_count_macs_per_token_matches_closed_form():
    assert count_macs_per_token(Config(), sample_zipf_counts(10**6, 10_000)) == 2 * 400 * 800 + 200 * 10_000
    config = Config(hidden_size=8, embedding_size=4, num_layers=1, tie_weights=True, adaptive_softmax=2)
    # LSTM, projection, head and tail. The tail has 3 token types and 20% of the tokens.
    expected_macs = 12 * 32 + 8 * 4 + 4 * 2 + 0.2 * 3 * 4
    assert count_macs_per_token(config, np.array([5, 3, 1, 1, 0])) == pytest.approx(expected_macs)


@pytest.mark.parametrize("seed", range(20))
def test_plan_spends_its_budget_and_hidden_size_is_monotonic_in_budget(seed):
    rng = random.Random(seed)
    token_counts = sample_zipf_counts(int(10 ** rng.uniform(3.5, 9)))
    budget_macs = 10 ** rng.uniform(10, 15)
    planner = Planner(token_counts, replica_count=2)
    config = planner.plan_for_budget(TIMED_CONFIG, budget_macs)
    larger_budget_config = planner.plan_for_budget(TIMED_CONFIG, 5 * budget_macs)
    run_macs = count_run_macs(config, token_counts)
    if config.total_epoch < get_max_epochs(config):
        assert run_macs == pytest.approx(budget_macs)
    assert run_macs <= budget_macs * 1.001
    assert run_macs <= count_run_macs(larger_budget_config, token_counts)
    assert config.hidden_size <= larger_budget_config.hidden_size
    assert config.batch_size % 2 == 0


def test_regularization_increases_with_epochs():
    partial_epoch = plan_config(sample_zipf_counts(10**8), 1e13)
    many_epochs = plan_config(sample_zipf_counts(10**5), 1e13)
    assert partial_epoch.total_epoch < 1
    assert many_epochs.total_epoch > 20
    assert (partial_epoch.keep_prob, partial_epoch.keep_recurrent) == (1, 1)
    assert max(many_epochs.keep_prob, many_epochs.keep_recurrent) < 0.9
    assert partial_epoch.weight_decay < many_epochs.weight_decay
    assert partial_epoch.batch_size > many_epochs.batch_size
    assert many_epochs.activation_penalty
    assert not partial_epoch.activation_penalty


def test_subword_model_uses_embedding_dropout_only_on_small_corpus():
    small_corpus_config = plan_config(sample_zipf_counts(20_000), 1e16)
    large_corpus_config = plan_config(sample_zipf_counts(400_000), 1e16)
    assert small_corpus_config.total_epoch == large_corpus_config.total_epoch
    assert small_corpus_config.keep_words < 1
    assert large_corpus_config.keep_words == 1


def test_dropout_is_high_only_when_parameters_far_outnumber_tokens():
    def plan_keep_prob(token_count, **overrides):
        token_counts = sample_zipf_counts(token_count, vocab_size=500)
        return plan_config(token_counts, 1e16, hidden_size=256, total_epoch=56, **overrides).keep_prob

    assert plan_keep_prob(20_000) < 0.7
    assert 0.84 < plan_keep_prob(125_000) < plan_keep_prob(10**7) < 1
    assert plan_keep_prob(2000, tokenizer="words") == 0.55
    assert 0.7 < plan_keep_prob(125_000, tokenizer="words") < 0.8


def test_many_epochs_lower_learning_rate_and_give_word_model_embedding_penalty_and_locked_dropout():
    token_counts = sample_zipf_counts(10**6)
    few_epochs = plan_config(token_counts, 1e14, tokenizer="words", total_epoch=3, batch_size=48)
    many_epochs = plan_config(token_counts, 1e14, tokenizer="words", total_epoch=48, batch_size=48)
    subword_config = plan_config(token_counts, 1e14, tokenizer="subword", total_epoch=48, batch_size=48)
    assert many_epochs.learning_rate == pytest.approx(few_epochs.learning_rate / 1.5, rel=0.02)
    assert many_epochs.weight_decay == pytest.approx(few_epochs.weight_decay / 1.5, rel=0.02)
    assert few_epochs.embedding_penalty == 0
    assert many_epochs.embedding_penalty == 1e-5
    assert subword_config.embedding_penalty == 0
    assert subword_config.learning_rate == many_epochs.learning_rate
    assert (few_epochs.lock_dropout, many_epochs.lock_dropout, subword_config.lock_dropout) == (False, True, False)


def test_small_vocabulary_gets_larger_layers_for_the_same_budget():
    small, large = (plan_config(sample_zipf_counts(200_000, vocab_size), 6e11) for vocab_size in (3000, 3001))
    assert small.hidden_size > large.hidden_size
    assert small.embedding_size > large.embedding_size


def test_large_vocabulary_raises_batch_size_on_small_budget():
    assert plan_config(sample_zipf_counts(10**7, vocab_size=500), 1e10).batch_size < 16
    assert plan_config(sample_zipf_counts(10**7, vocab_size=20_000), 1e10).batch_size > 32


def test_plan_keeps_overrides_and_adapts_other_fields_to_budget():
    token_counts = sample_zipf_counts(10**6)
    budget_macs = 3e12
    baseline = plan_config(token_counts, budget_macs)
    for overrides in (
        {"hidden_size": 2 * baseline.hidden_size, "keep_prob": 0.5},
        {"total_epoch": 2 * baseline.total_epoch},
    ):
        config = plan_config(token_counts, budget_macs, **overrides)
        assert {name: getattr(config, name) for name in overrides} == overrides
        assert count_run_macs(config, token_counts) == pytest.approx(budget_macs, rel=0.3)
    assert plan_config(token_counts, budget_macs, optimizer="sgd").weight_decay == 0


@pytest.mark.parametrize("preset", ["quick", "strong", "best"])
class TestRescalePreset:
    def test_preset_is_unchanged_on_ptb(self, preset):
        config = Config(model=preset)
        assert Planner(sample_zipf_counts(PTB_TOKEN_COUNT)).rescale_preset(config) == config

    def test_preset_is_the_scaling_rule_for_its_budget_on_ptb(self, preset):
        pytest.importorskip("treebank", reason="needs the [ptb] extra")
        config = Config(model=preset, tokenizer="ptb")
        token_counts = load_corpus(config).counts["train"]
        planner = Planner(token_counts, replica_count=8)
        plan = planner.plan_for_budget(
            TIMED_CONFIG.replace(tokenizer="ptb"), count_run_macs(config, token_counts)
        ).layers.plan
        assert plan == pytest.approx({name: getattr(config, name) for name in plan}, rel=0.02)

    def test_preset_keeps_compute_budget_on_other_corpora(self, preset):
        config = Config(model=preset)
        token_counts = sample_zipf_counts(1_500_000)
        rescaled_config = Planner(token_counts).rescale_preset(config)
        expected_macs = count_run_macs(config, sample_zipf_counts(PTB_TOKEN_COUNT))
        assert count_run_macs(rescaled_config, token_counts) == pytest.approx(expected_macs, rel=0.35)

    def test_preset_trains_one_full_epoch_on_corpus_beyond_its_budget(self, preset):
        assert Planner(sample_zipf_counts(10**10)).rescale_preset(Config(model=preset)).total_epoch == 1

    def test_total_epoch_override_is_kept_and_does_not_change_hidden_size(self, preset):
        planner = Planner(sample_zipf_counts(1_500_000))
        config = planner.rescale_preset(Config(model=preset, total_epoch=200))
        assert config.total_epoch == 200
        assert config.hidden_size == planner.rescale_preset(Config(model=preset)).hidden_size

    def test_fine_tuning_config_is_unchanged(self, preset):
        config = Config(model=preset, init_from="run")
        assert Planner(sample_zipf_counts(1000)).rescale_preset(config) == config


def test_help_marks_exactly_the_fields_that_the_planner_sets():
    config = Planner(np.full(500, 100)).plan_for_budget(Config(minutes=5, tokenizer="subword"), 1e13)
    planned_names = {name for name, (_, spec) in get_field_specs(Config).items() if spec.is_planned}
    assert config.layers.plan.keys() == planned_names
