"""Compares the test bits per byte of the `quick` preset, static and adapted, with those of PPMd and xz.

python -m tests.benchmarks.texts FILE...
"""

import argparse
import functools
import lzma
from pathlib import Path

import pyppmd

import tf_ptb
from tests.support import train_without_export, use_temporary_cache
from tf_ptb.text import splitting
from tf_ptb.text.io import selection
from tf_ptb.text.io.records import ReadOptions

_PPMD_ORDERS = (3, 4, 5, 6, 8, 12, 16, 32)
_PPMD_MEMORY_BYTES = 2**30


def read_splits(config, directory):
    """Returns the normalized bytes of each split, as training sees them."""
    corpus_files = selection.select_corpus_files(Path(config.data_path), ReadOptions()).files
    normalized_files = splitting.write_normalized_files(corpus_files, ReadOptions(), config.shuffle_lines, directory)
    splits = splitting.split_corpus_file(normalized_files, config.split)
    return {name: split.read_bytes() for name, split in splits.items()}


def compute_bits_per_byte(compress, train_bytes, held_out_bytes):
    """Returns the bits per byte that appending `held_out_bytes` adds to the compressed size of `train_bytes`."""
    return 8 * (len(compress(train_bytes + held_out_bytes)) - len(compress(train_bytes))) / len(held_out_bytes)


def select_ppmd_compressor(splits):
    """Returns the PPMd compressor whose order is best on the validation split."""
    compressors = [
        functools.partial(pyppmd.compress, max_order=order, mem_size=_PPMD_MEMORY_BYTES) for order in _PPMD_ORDERS
    ]
    return min(compressors, key=lambda compress: compute_bits_per_byte(compress, splits["train"], splits["valid"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    print("| text | kB | static | adapted | PPMd | xz -9 | seconds |")
    print("|---" * 7 + "|")
    for path in parser.parse_args().files:
        with use_temporary_cache() as directory:
            results = train_without_export(tf_ptb.Config(model="quick", data_path=path, save_path=directory / "run"))
            model = tf_ptb.load(results.save_path)
            bits_per_byte = [results.test_bits_per_byte, model.evaluate(adapt=True).bits_per_byte]
            splits = read_splits(model.config, directory)
        for compress in (select_ppmd_compressor(splits), functools.partial(lzma.compress, preset=9)):
            bits_per_byte.append(compute_bits_per_byte(compress, splits["train"], splits["test"]))
        cells = [
            path.name,
            f"{path.stat().st_size / 1000:,.0f}",
            *(f"{value:.3f}" for value in bits_per_byte),
            f"{results.seconds:.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
