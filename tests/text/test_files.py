"""Tests input file formats and compression."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import subprocess
import sys
from compression import zstd
from unittest import mock

import pyarrow.parquet
import pytest

from tests.support import ROOT, write_text
from tf_ptb import UsageError
from tf_ptb.text.io import files
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.utils import paths

TEXTS = ['It’s "a", b; c', "two\nlines", "=1+1"]
# Blank lines enclose a multi-line record.
EXPECTED_LINES = "\n\n".join(TEXTS).split("\n")


def read_text_lines(path, field=None):
    return list(files.read_text(str(path), ReadOptions(text_field=field)))


def make_csv_text(delimiter, columns=("id", "text"), preamble=""):
    buffer = io.StringIO()
    rows = [[text if column.strip().lower() == "text" else 1 for column in columns] for text in TEXTS]
    csv.writer(buffer, delimiter=delimiter).writerows([columns, *rows, [""] * len(columns)])
    return "\ufeff" + preamble + buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps({"id": 1, "text": text}) + "\r\n\n" for text in [*TEXTS, None])),
        ("a.txt", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
        ("a.csv", make_csv_text(",")),
        ("a.CSV", make_csv_text(";", (" Text ", "id"), preamble="sep=;\r\n")),
        ("a.csv", make_csv_text(",", preamble="My notes,\r\n,\r\n")),
        ("a.csv", make_csv_text(";", ("text",))),
        ("a.csv", make_csv_text(",", ("text",))),
        ("a.tsv", make_csv_text("\t")),
        ("a.csv", 'id, text\n1, "It’s ""a"", b; c"\n2, "two\nlines"\n3, =1+1'),
    ],
    ids=range(9),
)
def test_read_text_extracts_text_field_from_records(tmp_path, name, content):
    assert read_text_lines(write_text(tmp_path / name, content)) == EXPECTED_LINES


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", zstd)])
def test_read_text_decompresses_files_and_reports_corrupt_ones(tmp_path, suffix, module):
    path = tmp_path / f"a.csv{suffix}"
    content = module.compress(make_csv_text(",").encode())
    path.write_bytes(content)
    assert read_text_lines(path) == EXPECTED_LINES
    for corrupt_content in (content[:-9], b"plain"):
        path.write_bytes(corrupt_content)
        with pytest.raises(UsageError, match=f"Cannot read .*a.csv{suffix}"):
            read_text_lines(path)


def test_read_text_keeps_literal_quotes_in_unquoted_tsv(tmp_path):
    texts = ['"Hello," she said.', '"It began', "middle", 'and ended."', '"Last']
    path = write_text(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read_text_lines(path) == texts


def test_read_records_keeps_all_columns_and_detects_format_from_symlink_name(tmp_path):
    (tmp_path / "a.csv").symlink_to(write_text(tmp_path / "blob", ",text,a,a\n1,2,3,4"))
    (record,) = files.read_records(paths.to_absolute_path(tmp_path / "a.csv"), ReadOptions())
    assert record.fields == {"column_1": "1", "text": "2", "a": "3", "column_4": "4"}


def test_read_text_accepts_custom_or_empty_field(tmp_path):
    json_path = write_text(tmp_path / "a.dat", '{"body": "b"}')
    csv_path = write_text(tmp_path / "b.dat", "a,body\n1,b")
    assert read_text_lines(json_path, "body") == read_text_lines(csv_path, "body")
    assert read_text_lines(write_text(tmp_path / "a.csv", "a,text\n1,b"), "") == ["a,text", "1,b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"id": 1, "body": "a"}', "line 1, has no field 'text', only 'id', 'body'"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, is not a JSON object"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: the field 'text' is not a string"),
        ("a.csv", b"id;body\n1;a", "line 1, has no field 'text', only 'id', 'body'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4, is not a valid row .it has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2, is not a valid row"),
        ("a.csv", b"id,text\n1,a\n```", "line 3, is not a valid row .it has 1 cells"),
        ("a.txt", b"fine\n" * 200_000 + b"it\x92s", "line 200,001, is not utf-8 text .byte 0x92"),
    ],
    ids=range(8),
)
def test_parse_error_reports_file_and_line_number(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}, {message}"):
        read_text_lines(tmp_path / name)


def test_json_array_and_parquet_are_read_as_records(tmp_path):
    records = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
    assert read_text_lines(write_text(tmp_path / "a.json", json.dumps(records, indent=2))) == EXPECTED_LINES
    assert read_text_lines(write_text(tmp_path / "b.json", json.dumps(TEXTS))) == EXPECTED_LINES
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read_text_lines(tmp_path / "a.parquet") == EXPECTED_LINES
    with mock.patch.dict(sys.modules, pyarrow=None), pytest.raises(UsageError, match=r"\[parquet\]"):
        read_text_lines(tmp_path / "a.parquet")


def test_csv_cell_that_equals_the_field_name_is_not_a_header(tmp_path):
    path = write_text(tmp_path / "chat.csv", "sender,type,body\nAnn,text,hello\nBo,text,hi\n")
    with pytest.raises(UsageError, match="no field 'text', only 'sender', 'type', 'body'"):
        read_text_lines(path)
    assert read_text_lines(path, "body") == ["hello", "hi"]


def test_utterance_ids_are_split_off_and_passed_through(tmp_path):
    path = write_text(tmp_path / "hypotheses", "spk1-001 the cat\nspk1-002\tsat down\nspk1-003\n")
    records = files.read_records(path, ReadOptions(utterance_ids=True))
    assert [(record.fields["id"], record.text) for record in records] == [
        ("spk1-001", "the cat"),
        ("spk1-002", "sat down"),
        ("spk1-003", ""),
    ]


def test_archive_or_document_is_rejected_with_its_real_cause(tmp_path):
    text_path = write_text(tmp_path / "a.txt", "text")
    for archive_format in ("zip", "gztar"):
        path = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path, text_path.name)
        with pytest.raises(UsageError, match="an archive; extract it"):
            read_text_lines(path)
    with pytest.raises(UsageError, match="save it as plain text"):
        read_text_lines(shutil.copy(tmp_path / "archive.zip", tmp_path / "letter.docx"))


def test_directory_with_mixed_encodings_is_rejected_without_advising_one_encoding(tmp_path):
    (tmp_path / "new.txt").write_bytes("café au lait".encode())
    (tmp_path / "old.txt").write_bytes("naïve map".encode("cp1252"))
    with pytest.raises(UsageError, match=r"new.txt is UTF-8, and .*old.txt is not"):
        read_text_lines(tmp_path)


def test_zstandard_file_with_largest_window_is_read(tmp_path):
    # A frame header with a 2 GB window, and one uncompressed final block.
    (tmp_path / "a.zst").write_bytes(b"\x28\xb5\x2f\xfd\x00\xa8" + (4 << 3 | 1).to_bytes(3, "little") + b"text")
    assert read_text_lines(tmp_path / "a.zst") == ["text"]


def test_python_without_zstandard_rejects_only_zstandard_files(run, tmp_path):
    (tmp_path / "a.zst").write_bytes(zstd.compress(b"text"))
    script = "import runpy, sys; sys.modules['_zstd'] = None; runpy.run_module('tf_ptb.score', run_name='__main__')"

    def run_score(path):
        return subprocess.run([sys.executable, "-c", script, run, path], capture_output=True, text=True, cwd=ROOT)

    assert run_score(write_text(tmp_path / "a.txt", "text")).returncode == 0
    assert "without Zstandard support" in run_score(tmp_path / "a.zst").stderr
