"""Reads --vocab_file, which fixes a run's tokens and their ids."""

import collections
import os
import unicodedata

from tf_ptb.config.schema import MAX_VOCAB_SIZE
from tf_ptb.errors import UsageError
from tf_ptb.text.io import reading
from tf_ptb.text.tokenizers.base import EOS, UNK
from tf_ptb.text.vocabulary import Vocabulary


def read_vocab_file(path: str | os.PathLike[str], encoding: str) -> Vocabulary:
    """Reads one token per line, or a symbol table of `token id` lines. Appends <eos> and <unk> if they are missing."""
    rows: list[list[str]] = []
    for line in reading.read_lines(path, encoding):
        text = unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
        rows.append([cell for cell in text.replace("\t", " ").split(" ") if cell])
        if len(rows) > MAX_VOCAB_SIZE:
            raise UsageError(f"--vocab_file={path} has over {MAX_VOCAB_SIZE:,} lines, the maximum.")
    while rows and not rows[-1]:
        rows.pop()
    if not rows:
        raise UsageError(f"--vocab_file={path} is empty.")

    tokens_by_id: dict[int, str] = {}
    has_ids = len(rows[0]) == 2
    for index, row in enumerate(rows):
        location = f"--vocab_file={path}, line {index + 1:,},"
        if len(row) != 1 + has_ids or (has_ids and not row[1].isdecimal()):
            expected = "a token and its id" if has_ids else "one token"
            raise UsageError(f"{location} must have {expected}, got {' '.join(row)[:40]!r}.")
        token_id = int(row[1][:100]) if has_ids else index
        if token_id >= len(rows) or token_id in tokens_by_id:
            raise UsageError(f"{location} has the id {token_id}; the ids must be 0 to {len(rows) - 1}, once each.")
        tokens_by_id[token_id] = row[0]
    tokens = [tokens_by_id[token_id] for token_id in range(len(rows))]
    ((token, count),) = collections.Counter(tokens).most_common(1)
    if count > 1:
        raise UsageError(f"--vocab_file={path} lists {token!r} {count} times, expected once.")
    return Vocabulary(tokens + [token for token in (EOS, UNK) if token not in tokens])
