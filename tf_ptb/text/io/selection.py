"""Decides which files a path stands for, before any is read, and records why each other file is skipped."""

import collections
import dataclasses
import glob
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tf_ptb.errors import UsageError
from tf_ptb.text.io import file_types, reading, records
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.utils import atomic, terminal

SPLITS = ("train", "valid", "test")
UNSPLIT = "whole"
# These take precedence, in order, if a directory has several sets of splits, as the original PTB archive does.
_PREFERRED_PATTERNS = ("*.txt", "ptb.*.txt")
HIDDEN_NAME_REGEX = re.compile(r"^(\.|~\$|__MACOSX|__pycache__)|~$")
_SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
}
_SPLIT_ALIAS_REGEX = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_ALIAS)})(?![a-z])")
# In a corpus of source code, train.py and test.py are not splits.
_SOURCE_CODE_REGEX = re.compile(r"\.(py|ipynb|c|h|cc|cpp|go|rs|java|js|ts|rb|sh|lua)$")
_DOCUMENTATION_REGEX = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b", re.IGNORECASE)
_MAX_LISTED_FILES = 8

type SplitSets = dict[str, dict[str, list[Path]]]


@dataclasses.dataclass(frozen=True)
class FileSelection:
    files: dict[str, list[Path]]  # By split, or under UNSPLIT if the text has yet to be split.
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict)  # The reason for each.

    def describe_skipped(self) -> list[str]:
        """Returns a line for each reason to skip, with the names of its files."""
        paths_by_reason = collections.defaultdict(list)
        for path, reason in self.skipped.items():
            paths_by_reason[reason].append(path)
        return [f"{format_file_names(paths)} ({reason})" for reason, paths in paths_by_reason.items()]


def select_corpus_files(path: Path, options: ReadOptions) -> FileSelection:
    """Selects the files of each split, if `path` has predefined splits, or else of the whole text."""
    if path.is_file():
        return FileSelection({UNSPLIT: [path]})
    selector = _Selector(options)
    entries = [entry for entry in _expand_path(path) if not selector.skip_if_hidden(entry)]
    split_sets = group_entries_by_pattern(entries)
    pattern = find_complete_pattern(split_sets, path)
    if pattern is None:
        _reject_incomplete_splits(split_sets, path)
        return FileSelection({UNSPLIT: selector.select_files(entries, path)}, selector.skipped)

    files = {split: selector.select_files(split_sets[pattern][split], path, f"{split} files") for split in SPLITS}
    other_sets = {
        entry
        for splits in split_sets.values()
        if len(splits) == len(SPLITS)
        for group in splits.values()
        for entry in group
    }
    split_entries = {entry for group in split_sets[pattern].values() for entry in group}
    unassigned_files: list[Path] = []
    for entry in entries:
        if entry in split_entries:
            continue
        if entry in other_sets or _DOCUMENTATION_REGEX.match(entry.name):
            selector.skipped[entry] = "not part of the splits"
        else:
            unassigned_files += selector.walk_files(entry)
    # A copy of a split's file, such as its compressed original, adds no text.
    split_files = [file for group in files.values() for file in group]
    unassigned_files = selector.skip_duplicates(unassigned_files, split_files)
    if unassigned_files:
        raise UsageError(
            f"--data_path={path} has the splits {pattern}, and text that belongs to none: "
            f"{format_file_names(unassigned_files)}. Move that into a split's directory or elsewhere, "
            "or select the splits with a glob pattern."
        )
    return FileSelection(files, selector.skipped)


def select_input_files(path: Path, options: ReadOptions) -> FileSelection:
    """Selects the files to score or evaluate. Names of splits have no meaning here."""
    if not path.is_dir() and (path.exists() or not glob.has_magic(str(path))):
        return FileSelection({UNSPLIT: [path]})
    selector = _Selector(options)
    entries = [entry for entry in _expand_path(path) if not selector.skip_if_hidden(entry)]
    return FileSelection({UNSPLIT: selector.select_files(entries, path)}, selector.skipped)


def group_entries_by_pattern(entries: Iterable[Path]) -> SplitSets:
    """Groups `entries` by name pattern, such as wiki.*.tokens, and then by split.

    A split consists of one file, one directory, or numbered shards.
    """
    entries_by_pattern: SplitSets = collections.defaultdict(dict)
    for entry in entries:
        name = str(reading.get_uncompressed_name(entry)).lower()
        match = _SPLIT_ALIAS_REGEX.search(name)
        if match and not _SOURCE_CODE_REGEX.search(name):
            pattern = re.sub(r"\d+", "#", f"{name[: match.start()]}*{name[match.end() :]}")
            entries_by_pattern[pattern].setdefault(match[1], []).append(entry)
    # If a split has two aliases, the first in _SPLIT_BY_ALIAS takes precedence.
    return {
        pattern: {split: groups[alias] for alias, split in reversed(_SPLIT_BY_ALIAS.items()) if alias in groups}
        for pattern, groups in entries_by_pattern.items()
    }


def find_complete_pattern(split_sets: SplitSets, path: Path) -> str | None:
    """Returns the one pattern that has all three splits, or None if there is none."""
    patterns = [pattern for pattern, splits in split_sets.items() if len(splits) == len(SPLITS)]
    patterns = [pattern for pattern in _PREFERRED_PATTERNS if pattern in patterns][:1] or patterns
    if len(patterns) > 1:
        raise UsageError(
            f"--data_path={path} contains several sets of splits: {', '.join(patterns)}. "
            "Select one with a glob pattern, or move it into a separate directory."
        )
    return patterns[0] if patterns else None


def format_file_names(paths: list[Path]) -> str:
    names = ", ".join(terminal.escape_controls(path.name) for path in paths[:_MAX_LISTED_FILES])
    return f"{names} and {len(paths) - _MAX_LISTED_FILES:,} more" if len(paths) > _MAX_LISTED_FILES else names


def is_run_directory(path: Path) -> bool:
    return (path / "config.json").exists() and (path / "vocab.txt").exists()


def is_symlink_cycle(path: Path) -> bool:
    return path.is_symlink() and path.is_dir() and path.parent.resolve().is_relative_to(path.resolve())


class _Selector:
    """Walks directories, and records each entry that it skips."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.skipped: dict[Path, str] = {}

    def select_files(self, entries: list[Path], root: Path, description: str = "input files") -> list[Path]:
        """Returns the distinct text files in and under `entries`. `root` and `description` are for the error."""
        files = self.skip_duplicates([file for entry in entries for file in self.walk_files(entry)])
        if not files:
            skipped = "".join(f" Skipped: {line}." for line in FileSelection({}, self.skipped).describe_skipped())
            raise UsageError(f"{root} contains no {description}.{skipped}")
        return files

    def skip_if_hidden(self, path: Path) -> bool:
        if HIDDEN_NAME_REGEX.search(path.name):
            self.skipped[path] = "hidden or a backup"
        return path in self.skipped

    def walk_files(self, path: Path) -> Iterator[Path]:
        reason = self._find_skip_reason(path)
        if reason:
            self.skipped[path] = reason
        elif path.is_dir():
            for entry in _list_entries(path):
                if not self.skip_if_hidden(entry):
                    yield from self.walk_files(entry)
        else:
            yield path

    def skip_duplicates(self, files: list[Path], earlier_files: Iterable[Path] = ()) -> list[Path]:
        """Returns `files` without those whose decompressed bytes equal an earlier file's."""
        unique_files = []
        # Only files that start alike are hashed in full.
        files_by_head: dict[bytes, list[Path]] = collections.defaultdict(list)
        digests: dict[Path, bytes] = {}
        candidates = set(files)
        for file in [*earlier_files, *files]:
            similar_files = files_by_head[hashlib.sha256(reading.read_head(file)).digest()]
            if similar_files and file in candidates:
                for path in [*similar_files, file]:
                    if path not in digests:
                        digests[path] = reading.hash_content(path)
                original = next((path for path in similar_files if digests[path] == digests[file]), None)
                if original:
                    self.skipped[file] = "a duplicate"
                    continue
            similar_files.append(file)
            if file in candidates:
                unique_files.append(file)
        return unique_files

    def _find_skip_reason(self, path: Path) -> str | None:
        if path.is_dir():
            if is_run_directory(path):
                return "a run directory"
            return "a link to its own parent" if is_symlink_cycle(path) else None
        if not path.is_file():
            return "not a regular file"
        if path.name != records.KALDI_TRANSCRIPT_NAME and records.is_kaldi_directory(path.parent):
            return "Kaldi metadata"
        head = reading.read_head(path)
        reason = file_types.identify_secret(path, head) or file_types.identify_binary(
            path, head, self._options.encoding
        )
        if not reason and records.is_json_metadata(path, self._options):
            return "JSON without the text field"
        return reason


def _expand_path(path: Path) -> list[Path]:
    """Returns the entries of a directory, or the matches of a glob pattern, sorted by name."""
    if path.is_dir():
        return [path] if is_run_directory(path) else _list_entries(path)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UsageError(
            f"{path} is not a file or directory, and matches no files as a glob pattern. "
            "If the corpus has moved, pass --data_path, or a FILE to evaluate."
        )
    # A recursive pattern matches a directory as well as its contents.
    match_set = set(matches)
    return [match for match in matches if match_set.isdisjoint(match.parents)]


def _list_entries(directory: Path) -> list[Path]:
    return [directory / name for name in sorted(atomic.list_entry_names(directory))]


def _reject_incomplete_splits(split_sets: SplitSets, path: Path) -> None:
    """Concatenating a partial set of splits would leak its test split into the training data."""
    splits_by_stem: dict[str, set[str]] = collections.defaultdict(set)
    for pattern, splits in split_sets.items():
        # train.jsonl and test-01.txt are splits of one corpus, but The Night Train and The Turing Test are not.
        splits_by_stem[re.sub(r"[-_.]?#|\.\w+$", "", pattern)] |= splits.keys()
    if any(len(splits) > 1 for splits in splits_by_stem.values()) or split_sets.keys() & _PREFERRED_PATTERNS:
        pattern = max(split_sets, key=lambda pattern: len(split_sets[pattern]))
        missing_names = ", ".join(pattern.replace("*", split) for split in SPLITS if split not in split_sets[pattern])
        raise UsageError(
            f"--data_path={path} is missing {missing_names}. Add each missing split, or pass a single file to split."
        )
