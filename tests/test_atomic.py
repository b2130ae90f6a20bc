import pytest

from tf_ptb.utils import atomic


def test_failed_write_preserves_old_file_and_removes_temp_file(tmp_path):
    atomic.write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), atomic.write_file_atomically(tmp_path / "file") as temp_path:
        temp_path.write_text("partial")
        raise OSError("the disk is full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_write_directory_creates_new_directory_atomically_and_merges_into_existing_one(tmp_path):
    output_directory = tmp_path / "output"
    for file_name, expected_to_exist in (("first", False), ("second", True)):
        with atomic.write_directory_atomically(output_directory) as temp_directory:
            (temp_directory / "nested").mkdir()
            (temp_directory / "nested" / file_name).touch()
            assert output_directory.exists() == expected_to_exist
    assert atomic.list_entry_names(output_directory / "nested") == {"first", "second"}


@pytest.mark.parametrize(
    ("write_atomically", "relative_path"),
    [(atomic.write_file_atomically, ""), (atomic.write_directory_atomically, "file")],
)
def test_concurrent_writers_both_succeed(tmp_path, write_atomically, relative_path):
    target = tmp_path / "target"
    with write_atomically(target) as outer_temp_path, write_atomically(target) as inner_temp_path:
        (outer_temp_path / relative_path).write_text("last")
        (inner_temp_path / relative_path).write_text("first")
    assert (target / relative_path).read_text() == "last"
    assert [path.name for path in tmp_path.iterdir()] == ["target"]
