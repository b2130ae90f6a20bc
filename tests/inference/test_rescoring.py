"""Tests the rescore command."""

import json
import subprocess
import threading

import pytest

from tests.support import ROOT, build_command_line, run_command_in_process, write_text

GOOD = "The baker sells the bread."
BAD = "The baker bread. the"


def write_lists(path, lists):
    """Each list is a reference, or None, followed by (text, score) pairs."""
    records = [
        {"id": f"u{index}", "ref": reference, "hyps": [{"text": text, "score": score} for text, score in pairs]}
        for index, (reference, *pairs) in enumerate(lists)
    ]
    return write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def run_rescore(*arguments):
    result = run_command_in_process("rescore", *arguments)
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines())), result.stderr


def test_rescore_combines_scores_and_reports_word_error_rates(run, model, tmp_path):
    lists = [(GOOD, (BAD, -1), (GOOD, -2)), (GOOD, (BAD, 0), (GOOD, -1000)), (None, ("", -1))]
    records, stderr = run_rescore(run, write_lists(tmp_path / "a.jsonl", lists), "--lm_weight=2", "--word_bonus=0.5")
    assert [(record["id"], record["text"]) for record in records] == [("u0", GOOD), ("u1", BAD), ("u2", "")]
    assert records[0]["score"] == pytest.approx(-2 + 2 * model.score(GOOD)[0].log_prob + 0.5 * 5, abs=1e-3)
    # BAD has one substitution and one deletion.
    assert "WER 40.00% before, 20.00% after, 0.00% oracle, of 10 reference words" in stderr


def test_one_hypothesis_per_row_gives_the_same_output(run, tmp_path):
    nested = write_lists(tmp_path / "a.jsonl", [(GOOD, (BAD, -1), (GOOD, -2)), (None, (BAD, -3))])
    table = write_text(tmp_path / "a.csv", f"ID,Text,Score,Ref\nu0,{BAD},-1,{GOOD}\nu0, {GOOD},-2,\nu1,{BAD},-3,\n")
    nested_records, _ = run_rescore(run, nested, "--lm_weight=1")
    table_records, stderr = run_rescore(run, table, "--lm_weight=1")
    assert [record | {"text": record["text"].strip()} for record in table_records] == nested_records
    assert "of 5 reference words" in stderr


@pytest.mark.parametrize("score_scale", [0.1, 1000])
def test_tuning_finds_weights_on_any_score_scale_and_prints_them_as_flags(run, tmp_path, score_scale):
    path = write_lists(tmp_path / "a.jsonl", [(GOOD, (BAD, score_scale), (GOOD, 0))])
    records, stderr = run_rescore(run, path, f"--tune={path}")
    assert records[0]["text"] == GOOD
    assert "is also NBEST" in stderr
    assert run_rescore(run, path, *stderr.splitlines()[2].split())[0] == records


def test_tuning_selects_zero_when_the_model_does_not_help(run, tmp_path):
    path = write_lists(tmp_path / "a.jsonl", [(BAD, (BAD, 0), (GOOD, -1))])
    assert "--lm_weight=0 --word_bonus=0\n" in run_rescore(run, path, f"--tune={path}")[1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"hyps": [{"text": "a", "score": 1}]}', "line 3, has no field 'id'"),
        ('{"id": 3}', "line 3, has no field 'hyps'"),
        ('{"id": 3, "hyps": []}', "line 3: the field 'hyps' is an empty list"),
        ('{"id": 3, "hyps": ["a"]}', "line 3, hypothesis 1, must be an object"),
        ('{"id": 3, "hyps": [{"text": "a"}]}', "line 3, hypothesis 1, has no field 'score'"),
        ('{"id": 3, "text": "a", "score": "1,5"}', "line 3: the field 'score' must be a finite number"),
        ('{"id": 3, "text": "a", "score": NaN}', "line 3: the field 'score' must be a finite number"),
        ('{"id": 3, "text": "a", "score": 1}', "line 3, has no text in the field 'ref'"),
        ('{"id": 1, "text": "a", "score": 1}', "line 3: the id 1 recurs"),
    ],
)
def test_invalid_record_is_reported_with_its_file_and_line(run, tmp_path, record, message):
    valid_lines = [json.dumps({"id": number, "text": "a", "score": 0, "ref": "a"}) for number in (1, 2)]
    path = write_text(tmp_path / "a.jsonl", "\n".join([*valid_lines, record]))
    result = run_command_in_process("rescore", run, path, f"--tune={path}")
    assert result.returncode == 2
    assert f"a.jsonl, {message}" in result.stderr


def test_table_without_text_column_names_the_expected_fields(run, tmp_path):
    path = write_text(tmp_path / "a.csv", "utt,hypothesis,am_score\nu1,a,-1\n")
    stderr = run_command_in_process("rescore", run, path, "--lm_weight=1").stderr
    assert stderr.endswith("'am_score'. Expected records with id and hyps, or with id, text and score.\n")


def test_silent_utterance_counts_insertions_and_sentence_markers_are_not_words(run, tmp_path):
    path = write_lists(tmp_path / "a.jsonl", [(GOOD, (f"<s> {GOOD} </s>", 0)), ("", ("The", 0))])
    assert "WER 20.00% before" in run_rescore(run, path, f"--tune={path}")[1]


def test_rescore_answers_each_list_on_an_open_pipe(run):
    command_line = build_command_line("rescore", run, "-", "--lm_weight=1")
    with subprocess.Popen(command_line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        print(json.dumps({"id": 7, "hyps": [{"text": GOOD, "score": 0}]}), file=process.stdin, flush=True)
        line = process.stdout.readline()
        watchdog.cancel()
    assert json.loads(line)["id"] == 7
