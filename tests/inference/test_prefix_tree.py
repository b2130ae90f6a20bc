"""Prefix sharing, against running each sequence on its own."""

import random

import numpy as np
import pytest

from tf_ptb.inference import prefix_tree


@pytest.mark.parametrize("seed", range(20))
def test_run_sequences_matches_separate_runs_for_any_batch_and_call_size(model, seed, monkeypatch):
    rng = random.Random(seed)
    session = model._bundle.session
    sequences = [rng.choices(range(3), k=rng.randint(1, 9)) for _ in range(rng.randint(2, 40))]
    state_indices = rng.choices(range(2), k=len(sequences))
    states = np.random.default_rng(seed).random((2, session.state_size), np.float32)
    expected = [
        prefix_tree.run_sequence(session, sequence, states[index, None], return_log_probs=True)
        for sequence, index in zip(sequences, state_indices, strict=True)
    ]
    monkeypatch.setattr(prefix_tree, "_MAX_SEQUENCES_PER_BATCH", rng.choice([1, 7, 512]))
    monkeypatch.setattr(prefix_tree, "_MAX_ROWS_PER_CALL", rng.choice([1, 5, 512]))
    log_probs, final_states = prefix_tree.run_sequences(session, sequences, states, state_indices, True, True)
    np.testing.assert_allclose(log_probs, np.concatenate([outputs.log_probs for outputs in expected]), atol=1e-5)
    np.testing.assert_allclose(final_states, np.concatenate([outputs.states for outputs in expected]), atol=1e-5)


def test_score_runs_each_distinct_prefix_once(model, monkeypatch):
    session = model._bundle.session
    original_run = session.run_forward
    step_counts = []

    def count_steps(ids, *arguments):
        step_counts.append(ids.size)
        return original_run(ids, *arguments)

    monkeypatch.setattr(session, "run_forward", count_steps)
    model.score(["Zoë sells the bread", "Zoë sells the boats", "Zoë sells", "Zoë sells the bread"])
    # The empty prefix, Zoë, sells, the, bread and boats.
    assert sum(step_counts) == 6
