import csv
import html
import io
import json
import re

from tests.support import run_command_in_process, write_text
from tf_ptb.cli import score_formats
from tf_ptb.inference.results import Score, Scores, Word

TEXT = '=cmd() "a" <b>\x1b[2J\u2028'
WORDS = [Word("=cmd()", 0, 6, 30.0, True), Word('"a"', 7, 10, 0.0, False), Word("<b>\x1b[2J", 11, 18, 6.0, False)]
SCORE = Score(1, TEXT, -9.0, 4, 1, 9.5, -2.0, 1.5, words=WORDS)


def parse_tsv(text):
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))


def test_tsv_format_quotes_cells_and_escapes_formulas():
    rows = parse_tsv(score_formats.TsvFormatter().format_rows(SCORE, {"id": "a\tb", "start": -1.5, "text": TEXT}))
    assert [row["word"] for row in rows] == ["'=cmd()", '"a"', "<b>\ufffd[2J"]
    assert rows[0] == {
        "line": "1",
        "word": "'=cmd()",
        "start": "0",
        "end": "6",
        "bits": "30.0",
        "unknown": "TRUE",
        "id": "a\tb",
        "input_start": "-1.5",
    }


def test_json_format_escapes_line_separators():
    (line,) = score_formats.format_json(SCORE, {}).splitlines()
    record = json.loads(line)
    assert record["text"] == TEXT
    assert record["words"][1]["start"] == 7


def test_color_format_colors_words_and_replaces_control_characters():
    output = score_formats.format_color(SCORE, {})
    assert "4;30;48;2;255;80;40m=cmd()" in output
    assert '30;48;2;255;255;255m"a"' in output
    assert "\x1b" not in re.sub(r"\x1b\[[\d;]*m", "", output)


def test_html_repr_escapes_markup():
    output = Scores([SCORE])._repr_html_()
    assert "<b>" not in output
    assert html.unescape(re.sub("<.*?>", "", output)).startswith(TEXT)


def test_score_command_prints_tsv_row_per_record_or_word_and_supports_color(run, tmp_path):
    input_path = write_text(tmp_path / "a.csv", "id;text\n7;the bread\n8;\n")
    for flags, expected_ids in (([], ["7", "8"]), (["--per_word"], ["7", "7"])):
        rows = parse_tsv(run_command_in_process("score", run, input_path, "--format=tsv", "--eos=false", *flags).stdout)
        assert [row["id"] for row in rows] == expected_ids
        assert rows[0]["line"] == "2"
    assert "48;2;" in run_command_in_process("score", run, input_path, "--format=color").stdout
