"""python -m tf_ptb.rescore"""

import collections
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import tf_ptb
from tf_ptb.cli import runner, score_formats
from tf_ptb.cli.command import Command
from tf_ptb.config import DEFAULT_ENCODING
from tf_ptb.config.field_specs import FieldSpec
from tf_ptb.errors import InputWarning, UsageError
from tf_ptb.text.io import reading
from tf_ptb.text.io.nbest import NBestList, read_nbest_lists

if TYPE_CHECKING:
    from tf_ptb.inference.rescoring import ScoredLists
    from tf_ptb.inference.trained_model import TrainedModel

_MAX_WEIGHT = 1_000_000
_TUNE_HELP = "N-best lists with references, other than NBEST, on which to choose --lm_weight and --word_bonus."
_LM_WEIGHT = FieldSpec("The weight of the model's log-probability, in nats.", None, at_least=0, at_most=_MAX_WEIGHT)
_WORD_BONUS = FieldSpec("The score added for each word. Default: 0.", None, at_least=-_MAX_WEIGHT, at_most=_MAX_WEIGHT)
FLAGS = {
    "tune": (str, FieldSpec(_TUNE_HELP, None)),
    "lm_weight": (float, _LM_WEIGHT),
    "word_bonus": (float, _WORD_BONUS),
    "encoding": (str, FieldSpec("The character encoding of the n-best files.", DEFAULT_ENCODING)),
}


def main(
    run: str,
    nbest: str,
    tune: str | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    encoding: str = DEFAULT_ENCODING,
) -> None:
    """Prints the best hypothesis of each n-best list, and the word error rate.

    NBEST is JSON Lines of {"id": ..., "ref": ..., "hyps": [{"text": ..., "score": ...}]}, or has one hypothesis per
    record or CSV row, with id, text and score. A higher score is better, and ref is optional. - is standard input.
    """
    if tune is not None and (lm_weight, word_bonus) != (None, None):
        raise UsageError(f"--tune={tune} chooses --lm_weight and --word_bonus. Pass either it or them.")
    if tune is None and lm_weight is None:
        raise UsageError(
            "Pass --tune=FILE, with lists that have references, or --lm_weight. A wrong weight makes the lists worse."
        )
    from tf_ptb.inference import rescoring

    weights = rescoring.Weights(
        _LM_WEIGHT.validate_value("lm_weight", lm_weight or 0, float),
        _WORD_BONUS.validate_value("word_bonus", word_bonus or 0, float),
    )
    model = tf_ptb.load(run)
    if tune is not None:
        if Path(tune).resolve() == Path(nbest).resolve():
            warnings.warn(
                f"--tune={tune} is also NBEST, so its word error rate is optimistic.", InputWarning, stacklevel=1
            )
        blocks = [scored for _, scored in _score_file(model, tune, encoding, is_tuning=True)]
        tuning_lists = rescoring.ScoredLists.concatenate(blocks)
        weights = rescoring.tune_weights(tuning_lists)
        _report_error_rates(tune, tuning_lists.count_error_totals(weights))
    print(f"--lm_weight={weights.lm_weight:g} --word_bonus={weights.word_bonus:g}", file=sys.stderr)

    error_totals: collections.Counter[str] = collections.Counter()
    for block, scored in _score_file(model, nbest, encoding, is_tuning=False):
        totals = scored.compute_totals(weights)
        texts = [text for nbest_list in block for text in nbest_list.texts]
        for nbest_list, index in zip(block, scored.find_best(totals).tolist(), strict=True):
            record = {"id": nbest_list.utterance_id, "text": texts[index], "score": float(totals[index])}
            print(score_formats.encode_json_line(record))
        sys.stdout.flush()
        error_totals += scored.count_error_totals(weights)
    _report_error_rates(nbest, error_totals)


def _score_file(
    model: TrainedModel, path: str, encoding: str, is_tuning: bool
) -> Iterator[tuple[list[NBestList], ScoredLists]]:
    """Yields blocks of lists with their scores, and shows the progress on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from tf_ptb.inference.rescoring import score_lists

    # Results on the same terminal show the progress themselves.
    shows_progress = sys.stderr.isatty() and (is_tuning or not sys.stdout.isatty())
    progress = Progress(
        "{task.description}",
        BarColumn(),
        "{task.completed:,} lists",
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not shows_progress,
    )
    task_id = progress.add_task("tuning" if is_tuning else "rescoring", total=None)
    group_lists = reading.group_available_items if path == reading.STANDARD_INPUT else reading.group_into_blocks
    with progress:
        for block in group_lists(read_nbest_lists(path, encoding), lambda nbest_list: sum(map(len, nbest_list.texts))):
            for nbest_list in block:
                if is_tuning and nbest_list.reference is None:
                    raise UsageError(f"{nbest_list.location}, has no text in the field 'ref', which --tune requires.")
            yield block, score_lists(model, block)
            progress.advance(task_id, len(block))


def _report_error_rates(path: str, totals: collections.Counter[str]) -> None:
    if totals["words"]:
        rates = ", ".join(f"{totals[name] / totals['words']:.2%} {name}" for name in ("before", "after", "oracle"))
        print(f"{reading.describe_path(path)}: WER {rates}, of {totals['words']:,} reference words", file=sys.stderr)
    else:
        print(f"{reading.describe_path(path)}: no WER, since no record has the field 'ref'", file=sys.stderr)


COMMAND = Command("rescore", "RUN NBEST", main, FLAGS, "runs/speech test.jsonl --tune=dev.jsonl > best.jsonl")

if __name__ == "__main__":
    runner.run_command(COMMAND)
