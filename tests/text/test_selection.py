"""Tests which files a path stands for, and what is reported about the others."""

import gzip

import pytest

from tests.support import write_text
from tf_ptb import InputWarning, UsageError
from tf_ptb.text.io import files
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.io.selection import SPLITS, select_corpus_files


def create_files(directory, names):
    """Creates a file for each of the space-separated `names`, with its name as its text."""
    for name in names.split():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(gzip.compress(name[:-3].encode()) if name.endswith(".gz") else name.encode())


def select_names(directory, pattern=""):
    """Returns the relative names of each split's files, and the reason for each skipped name."""
    selection = select_corpus_files(directory / pattern, ReadOptions())
    names = {split: [str(path.relative_to(directory)) for path in paths] for split, paths in selection.files.items()}
    return names, {path.name: reason for path, reason in selection.skipped.items()}


def test_selection_sorts_by_name_and_skips_hidden_files_and_run_directories(tmp_path):
    create_files(
        tmp_path, "b.txt a.txt c/the-test.txt .DS_Store .notes a.txt~ a.txt.gz run/config.json run/vocab.txt train.py"
    )
    names, skipped = select_names(tmp_path)
    assert names == {"whole": ["a.txt", "b.txt", "c/the-test.txt", "train.py"]}
    assert skipped.keys() == {".notes", "a.txt~", "a.txt.gz", "run"}
    with pytest.warns(InputWarning, match="Skipped"):
        assert list(files.read_text(tmp_path, ReadOptions())) == names["whole"]


@pytest.mark.parametrize(
    ("split_names", "other_names"),
    [
        ("wiki.train.tokens wiki.valid.tokens wiki.test.tokens", "README wiki.train.tokens.gz"),
        ("ptb.char.train.txt ptb.char.valid.txt ptb.char.test.txt", ""),
        ("ptb.train.txt ptb.valid.txt ptb.test.txt", "ptb.char.train.txt ptb.char.valid.txt ptb.char.test.txt"),
        ("Train-01.jsonl.gz dev-01.jsonl test-01.jsonl", ""),
        ("train/a.txt validation/b.txt test/c.txt", ""),
    ],
)
def test_selection_recognizes_common_split_names(tmp_path, split_names, other_names):
    create_files(tmp_path, f"{split_names} {other_names}")
    names, skipped = select_names(tmp_path)
    assert names == {split: [name] for split, name in zip(SPLITS, split_names.split(), strict=True)}
    assert skipped.keys() == set(other_names.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("my_train.en my_test.en", "is missing my_valid.en"),
        ("a.txt val.txt test.txt", "is missing train"),
        ("dev/a test/b training/c journal/monday.txt big.txt", "belongs to none: big.txt, monday.txt"),
        ("train.txt valid.txt test.txt train2.txt", "belongs to none: train2.txt"),
        ("train.txt valid.txt test.txt dev.txt", "belongs to none: dev.txt"),
    ],
)
def test_selection_rejects_incomplete_splits_and_text_outside_the_splits(tmp_path, names, message):
    create_files(tmp_path, names)
    with pytest.raises(UsageError, match=message):
        select_names(tmp_path)


def test_titles_that_contain_split_names_are_texts(tmp_path):
    names = ["The Night Train.txt", "The Turing Test.txt"]
    for name in names:
        write_text(tmp_path / name, name)
    assert select_names(tmp_path) == ({"whole": names}, {})


def test_secrets_binary_files_and_metadata_are_skipped_with_a_reason(tmp_path):
    create_files(tmp_path, "notes.txt log.md id_rsa secrets.env server.pem")
    write_text(tmp_path / "deploy.txt", "-----BEGIN EC PRIVATE KEY-----\n")
    write_text(tmp_path / "metadata.json", '{\n"author": "unknown"\n}')
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.7\n")
    (tmp_path / "index.db").write_bytes(b"SQLite format 3\0")
    names, skipped = select_names(tmp_path)
    assert names == {"whole": ["log.md", "notes.txt"]}
    assert {skipped.pop(name) for name in ("id_rsa", "secrets.env", "server.pem", "deploy.txt")} == {
        "may contain secrets"
    }
    assert skipped.keys() == {"metadata.json", "cover.png", "paper.pdf", "index.db"}
    assert select_names(tmp_path, "*.md") == ({"whole": ["log.md"]}, {})


def test_copy_or_link_is_read_once_but_a_differing_compressed_namesake_is_read(tmp_path):
    write_text(tmp_path / "mail.txt", "new mail")
    write_text(tmp_path / "mail2.txt", "new mail")
    (tmp_path / "mail3.txt").symlink_to(tmp_path / "mail.txt")
    (tmp_path / "mail.txt.gz").write_bytes(gzip.compress(b"old mail"))
    assert select_names(tmp_path) == (
        {"whole": ["mail.txt", "mail.txt.gz"]},
        {"mail2.txt": "a duplicate", "mail3.txt": "a duplicate"},
    )


def test_kaldi_directory_gives_its_transcripts_without_ids(tmp_path):
    write_text(tmp_path / "text", "utt-1 good morning\nutt-2 good night\n")
    write_text(tmp_path / "wav.scp", "utt-1 /audio/1.wav\nutt-2 /audio/2.wav\n")
    write_text(tmp_path / "utt2spk", "utt-1 a\nutt-2 b\n")
    with pytest.warns(InputWarning, match=r"utt2spk, wav.scp \(Kaldi metadata\)"):
        assert list(files.read_text(tmp_path, ReadOptions())) == ["good morning", "good night"]
