"""Fuzzes the tokenizers with random text, and the readers with corrupt files and run directories.

Stops at the first exception other than UsageError or Diverged.

python -m tests.benchmarks.fuzz tokenizers|readers|runs [--seconds=300]
"""

import argparse
import bz2
import collections
import csv
import functools
import gzip
import io
import json
import lzma
import random
import re
import shutil
import tempfile
import time
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet

import tf_ptb
from tests.support import (
    EDGE_CASE_STRINGS,
    RAW_SENTENCES,
    ROOT,
    generate_corpus_text,
    generate_random_unicode,
    make_tiny_config,
    normalize_reference,
    train_without_export,
    use_temporary_cache,
)
from tf_ptb.run_directory import RunDirectory
from tf_ptb.text.corpus import load_corpus
from tf_ptb.text.io.files import read_records
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.tokenizers.factory import create_tokenizer
from tf_ptb.text.tokenizers.subword_training import learn_tokens
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.tokenizers.word_tokenizers import WORD_TOKENIZERS
from tf_ptb.text.vocabulary import Vocabulary

FIXTURES_DIRECTORY = ROOT / "tests/fixtures"
EDGE_CASE_JSON_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.5,
    10**30,
    float("nan"),
    "",
    "auto",
    "gru",
    "../x",
    "\0",
    [],
    {},
    [1],
    {"a": []},
]
_COMPRESSORS = [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)]
_VOCAB_SIZE = 10_000
_MAX_SEED = 2**62


@functools.cache
def train_subword_tokenizer(name):
    training_text = "".join(EDGE_CASE_STRINGS * 9) + generate_corpus_text()
    return SubwordTokenizer(name, learn_tokens(name, training_text, 10**6, _VOCAB_SIZE))


def fuzz_tokenizer(rng, directory):
    """Checks that NFC and NFD text give the same tokens, and that detokenizing and vocabulary files round-trip."""
    name = rng.choice([*WORD_TOKENIZERS, "chars", "subword"])
    lines = [generate_random_unicode(rng) for _ in range(20)]
    uses_subwords = name == "subword" or (name == "chars" and rng.random() < 0.5)
    tokenizer = train_subword_tokenizer(name) if uses_subwords else create_tokenizer(name, None)

    def tokenize_normalized(form):
        return [tokenizer.tokenize(unicodedata.normalize(form, line)) for line in lines]

    token_rows = tokenize_normalized("NFC")
    assert token_rows == tokenize_normalized("NFD")

    composed_rows = [[unicodedata.normalize("NFC", token) for token in row] for row in token_rows]
    texts = list(map(tokenizer.detokenize, composed_rows))
    if uses_subwords:
        assert texts == list(map(normalize_reference, lines)), lines

    Vocabulary.from_counts(collections.Counter(sum(composed_rows, [])), _VOCAB_SIZE).write(directory / "vocab")
    _, oov_log_probs = Vocabulary.read(directory / "vocab").tokens_to_ids(sum(token_rows, []))
    assert not oov_log_probs.any(), lines

    if rng.random() < 0.1:
        content = "\n".join(lines).encode()
        if rng.random() < 0.5:
            content = corrupt_bytes(rng, content)
        (directory / "text").write_bytes(content)
        overrides = {
            "tokenizer": rng.choice(["auto", name]),
            "shuffle_lines": rng.random() < 0.3,
            "split": rng.choice(["spread", "tail"]),
        }
        load_corpus(make_tiny_config(directory / "text", None, **overrides))


def serialize_records(rng, texts, suffix):
    """Returns `texts` as the content of a `suffix` file, and the texts that a reader should return for it."""
    if suffix == ".txt":
        content = "\n".join(["x", *texts])
        return content, content.split("\n")
    if suffix == ".jsonl":
        lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=rng.random() < 0.5) + "\n" for text in texts]
        return "".join(lines), texts
    if suffix == ".json":
        return json.dumps([{"text": text} for text in texts], indent=rng.choice([None, 1])), texts
    buffer = io.StringIO()
    delimiter = rng.choice(",;\t")
    writer = csv.writer(buffer, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    column_count = rng.randrange(1, 4)
    if delimiter == "\t":
        # A tab within a cell makes a TSV file ambiguous, and spreadsheets allow none.
        texts = [text.replace("\t", " ") for text in texts]
    writer.writerow(["text", "a", "b"][:column_count])
    writer.writerows([text, 1, "c,d"][:column_count] for text in texts)
    return buffer.getvalue(), texts


def fuzz_reader(rng, directory):
    """Checks that a valid file round-trips, and that a UsageError occurs only for a corrupt file and names it."""
    texts = [re.sub("[\r\ufeff]", "", generate_random_unicode(rng)) + "x" for _ in range(rng.randrange(1, 6))]
    suffix = rng.choice([".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet"])
    if suffix == ".parquet":
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), buffer)
        content = buffer.getvalue()
        expected = texts
        compression_suffix, compress = _COMPRESSORS[0]
    else:
        serialized, expected = serialize_records(rng, texts, suffix)
        compression_suffix, compress = rng.choice(_COMPRESSORS)
        content = serialized.encode(rng.choice(["utf-8", "utf-8-sig"]))
    corruption = rng.choice([None, "before_compression", "after_compression"])
    if corruption == "before_compression":
        content = corrupt_bytes(rng, content)
    content = compress(content)
    if corruption == "after_compression":
        content = corrupt_bytes(rng, content)
    path = Path(tempfile.mkdtemp(dir=directory), f"file{suffix}{compression_suffix}")
    path.write_bytes(content)
    try:
        actual = [record.text for record in read_records(rng.choice([path, path.parent]), ReadOptions())]
    except tf_ptb.UsageError as error:
        assert corruption and path.name in str(error), error
        raise
    finally:
        shutil.rmtree(path.parent)
    if not corruption:
        assert actual == expected


def corrupt_bytes(rng, content):
    """Returns `content` with a random range replaced by up to two random bytes."""
    start = rng.randrange(len(content) + 1)
    end = rng.choice([start, start + 1, start + rng.randrange(50), len(content)])
    return content[:start] + rng.randbytes(rng.randrange(3)) + content[end:]


def corrupt_json_value(rng, value):
    """Deletes or replaces one randomly chosen element of `value`, at any depth, and returns the result."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(EDGE_CASE_JSON_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = corrupt_json_value(rng, value[key])
    return value


def corrupt_file(rng, path):
    """Corrupts or deletes `path`. 60% of cases keep the file format valid, to get past its checksum or parser."""
    content = path.read_bytes()
    keep_format = rng.random() < 0.6
    if keep_format and path.suffix == ".json":
        path.write_text(json.dumps(corrupt_json_value(rng, json.loads(content))))
    elif keep_format and path.suffix == ".npz":
        arrays = dict(np.load(io.BytesIO(content)))
        name = rng.choice(["position", rng.choice(list(arrays))])
        replacement = rng.choice([np.zeros(2), np.array("x"), np.full(arrays[name].shape, np.nan), np.array([{}])])
        if name == "position":
            replacement = np.array(json.dumps(corrupt_json_value(rng, json.loads(arrays[name].item()))))
        np.savez(path, **arrays | {name: replacement})
    elif keep_format and path.suffix == ".keras":
        with zipfile.ZipFile(io.BytesIO(content)) as original, zipfile.ZipFile(path, "w") as corrupted:
            for name in original.namelist():
                corrupted.writestr(name, corrupt_bytes(rng, original.read(name)))
    elif rng.random() < 0.1:
        path.unlink()
    else:
        path.write_bytes(corrupt_bytes(rng, content))


def fuzz_run_directory(rng, directory):
    """Corrupts one file in a copy of a fixture run, resumes the run if that file is a checkpoint, and loads it."""
    fixture = rng.choice(sorted(FIXTURES_DIRECTORY.glob("format_*")))
    shutil.rmtree(directory / "run", ignore_errors=True)
    run = RunDirectory(shutil.copytree(fixture / "run", directory / "run"))
    config = run.read_metadata().config.replace(data_path=fixture / "text.txt", save_path=run.path, total_epoch=3)
    path = rng.choice([run.config, run.config, run.vocab, run.keras_model, max(run.checkpoints.iterdir())])
    corrupt_file(rng, path)
    if path.suffix == ".npz":
        train_without_export(config)
    tf_ptb.load(run.path).score(RAW_SENTENCES)


TARGETS = {"tokenizers": fuzz_tokenizer, "readers": fuzz_reader, "runs": fuzz_run_directory}


def run_fuzzer(target, seeds, directory, max_seconds=float("inf")):
    """Runs one case of `target` per seed, and returns the counts of accepted and rejected inputs."""
    run_case = TARGETS[target]
    counts = collections.Counter()
    deadline = time.monotonic() + max_seconds
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        try:
            run_case(random.Random(seed), directory)
            counts["accepted"] += 1
        except tf_ptb.UsageError, tf_ptb.Diverged:
            counts["rejected"] += 1
        except Exception as error:
            error.add_note(f"Reproduce with --seed={seed}.")
            raise
    return dict(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="seed of the first case")
    options = parser.parse_args()
    with use_temporary_cache() as directory:
        print(run_fuzzer(options.target, range(options.seed, _MAX_SEED), directory, options.seconds))


if __name__ == "__main__":
    main()
