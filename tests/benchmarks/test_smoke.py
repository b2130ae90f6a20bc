"""Smoke tests for the benchmarks. They assert no timings."""

import pytest

from tests.benchmarks import compare, fuzz


def test_compare_prints_throughput_of_tf_ptb_and_baseline(capsys):
    compare.main(["smoke", "--peers", "keras", "--rounds=1", "--seconds=0.01"])
    last_line = capsys.readouterr().out.splitlines()[-1]
    row_name, peer, tf_ptb_speed, peer_speed = (cell.strip() for cell in last_line.split("|")[1:5])
    assert (row_name, peer) == ("smoke", "keras")
    assert all(int(speed.split()[0].replace(",", "")) > 0 for speed in (tf_ptb_speed, peer_speed))


@pytest.mark.parametrize(("target", "case_count"), [("tokenizers", 100), ("readers", 500), ("runs", 8)])
def test_fuzzer_accepts_and_rejects_inputs_without_unexpected_exceptions(tmp_path, target, case_count):
    counts = fuzz.run_fuzzer(target, range(case_count), tmp_path)
    assert counts["accepted"] > 0
    assert counts["rejected"] > 0
