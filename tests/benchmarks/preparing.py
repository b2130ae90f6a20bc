"""Times the preprocessing of a raw text file, repeated to each of the specified sizes.

python -m tests.benchmarks.preparing FILE MEGABYTES...
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tf_ptb
from tests.benchmarks.compare import get_peak_memory_gigabytes
from tests.support import use_temporary_cache
from tf_ptb.utils.tensorflow_setup import import_tensorflow


def measure_preprocessing(path):
    """Loads `path` as a corpus, and returns the table cells."""
    import_tensorflow()
    from tf_ptb.text.corpus import load_corpus

    start_time = time.perf_counter()
    corpus = load_corpus(tf_ptb.Config(data_path=path))
    seconds = time.perf_counter() - start_time
    megabytes = path.stat().st_size / 1e6
    return [
        f"{megabytes:.0f}",
        f"{len(corpus.vocabulary):,}",
        f"{seconds:.1f}",
        f"{megabytes / seconds:.1f}",
        f"{get_peak_memory_gigabytes():.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("megabytes", type=int, nargs="+")
    options = parser.parse_args()
    content = options.file.read_bytes()
    print("| MB | vocabulary | seconds | MB/s | peak GB |")
    print("|---" * 5 + "|")
    spawn_context = multiprocessing.get_context("spawn")
    for megabytes in options.megabytes:
        with use_temporary_cache() as directory, ProcessPoolExecutor(1, spawn_context) as executor:
            path = directory / "text.txt"
            repeat_count = round(megabytes * 1e6 / len(content))
            with path.open("wb") as file:
                file.writelines(content for _ in range(repeat_count))
            cells = executor.submit(measure_preprocessing, path).result()
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
