"""Builds the configuration layers that come from a resumed or fine-tuned run, and from the corpus."""

import dataclasses
from typing import Any

from tf_ptb.config import Config, field_specs, presets
from tf_ptb.config.field_specs import FineTuning
from tf_ptb.config.schema import DerivedLayers
from tf_ptb.errors import UsageError
from tf_ptb.run_directory import RunDirectory, RunMetadata
from tf_ptb.stored_formats import CORPUS_VERSION
from tf_ptb.text.corpus import Corpus
from tf_ptb.text.vocab_file import read_vocab_file
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.training.fine_tuning import apply_fine_tuning_defaults
from tf_ptb.utils import paths

_SPECS = field_specs.get_field_specs(Config)

_FINE_TUNING_EPOCHS = 6


@dataclasses.dataclass(frozen=True)
class ResolvedRun:
    """A run's configuration before the corpus is read, and what it reuses from an earlier run."""

    config: Config
    is_resumed: bool = False
    corpus_version: int = CORPUS_VERSION
    vocabulary: Vocabulary | None = None  # None builds one from the corpus.
    # In a cluster, only the chief has these two.
    stored: RunMetadata | None = None  # The metadata of the resumed run.
    source: RunDirectory | None = None  # The run to fine-tune.


def resolve_run(config: Config) -> ResolvedRun:
    """Applies the user's overrides to the run in `save_path`, or else to `init_from`, or else to the preset."""
    overrides = {name: getattr(config, name) for name in config.overrides}
    for name in overrides.keys() & {"data_path", "init_from", "vocab_file"}:
        overrides[name] = paths.to_absolute_path(overrides[name])

    if config.save_path is not None:
        run_directory = RunDirectory(config.save_path)
        paths.check_saved_model_path(run_directory.path)
        if run_directory.config.exists():
            stored = run_directory.read_metadata()
            if run_directory.list_checkpoints():
                return _resolve_resumed_run(run_directory, stored, overrides)
            if run_directory.keras_model.exists() or run_directory.saved_model.exists():
                raise UsageError(
                    f"--save_path={run_directory.path} contains a trained model but no checkpoint to resume from. "
                    f"Choose a new directory, with --init_from={run_directory.path} to fine-tune that model."
                )
            # No step was saved, so any flag may change.
            overrides = stored.overrides | overrides

    if overrides.get("init_from") is not None:
        if overrides.get("vocab_file") is not None:
            raise UsageError(f"--vocab_file={overrides['vocab_file']} conflicts with --init_from, which keeps its own.")
        return _resolve_fine_tuning_run(RunDirectory(overrides["init_from"]), overrides)
    config = Config(**overrides)
    if config.vocab_file is None:
        return ResolvedRun(config)
    vocabulary = read_vocab_file(config.vocab_file, config.encoding)
    if config.uses_subwords and not vocabulary.has_bytes:
        raise UsageError(
            f"--tokenizer={config.tokenizer} needs byte tokens, as in the vocab.txt of such a run, and "
            f"--vocab_file={config.vocab_file} has none. Use a word-level tokenizer."
        )
    return ResolvedRun(config, vocabulary=vocabulary)


def apply_corpus_defaults(config: Config, corpus: Corpus, replica_count: int) -> Config:
    """Sets the defaults of a new run that depend on its corpus."""
    config = config.apply_corpus_defaults(
        tokenizer=corpus.tokenizer.name,
        shuffle_lines=corpus.is_shuffled,
        # Training must see <unk>, since scoring will. A singleton in a fine-tuning corpus need not be a rare word.
        hide_rare_words=corpus.has_too_few_unknowns() and not config.init_from,
        # Scoring starts each line from a zero state. Published runs on pre-tokenized benchmarks never reset it.
        reset_at_lines=corpus.tokenizer.name not in ("ptb", "words"),
    )
    return apply_fine_tuning_defaults(config, corpus.counts["train"], replica_count) if config.init_from else config


def check_optimizer_flags(config: Config) -> None:
    if config.weight_decay and config.optimizer == "sgd":
        raise UsageError(f"--weight_decay={config.weight_decay} requires --optimizer=adamw or muon, not sgd.")


def check_corpus_is_unchanged(run: ResolvedRun, checksums: dict[str, str]) -> None:
    if run.stored and run.stored.checksums != checksums:
        stored_path = run.stored.config.data_path or "the Penn Treebank"
        difference = f"the corpus or its vocabulary differs (--data_path was {stored_path})"
        raise _create_mismatch_error(run.config.save_path, [difference])


def _resolve_resumed_run(run_directory: RunDirectory, stored: RunMetadata, overrides: dict[str, Any]) -> ResolvedRun:
    stored_values = field_specs.to_dict(stored.config)
    stored_values["init_from"] = paths.to_absolute_path(stored.config.init_from)
    immutable = {name: value for name, value in stored_values.items() if not _SPECS[name][1].mutable_on_resume}
    if conflicts := _find_conflicts(overrides, immutable):
        if conflicts == ["minutes"]:
            raise UsageError(
                f"--minutes={overrides['minutes']:g} plans a new run, and --save_path={run_directory.path} already has "
                f"one, of {stored.config.total_epoch:g} epochs. Omit --minutes to resume it, raise --total_epoch to "
                "train it further, or choose a new directory."
            )
        differences = [f"--{name} was {immutable[name]}, not {overrides[name]}" for name in conflicts]
        raise _create_mismatch_error(run_directory.path, differences)
    return ResolvedRun(
        Config(layers=DerivedLayers(run=stored_values), **overrides),
        is_resumed=True,
        corpus_version=stored.corpus_version,
        vocabulary=Vocabulary.read(run_directory.vocab, stored.extra_symbols),
        stored=stored,
    )


def _resolve_fine_tuning_run(source: RunDirectory, overrides: dict[str, Any]) -> ResolvedRun:
    """Keeps the source's architecture, and inherits its hyperparameters for a few epochs."""
    source_metadata = source.read_metadata()
    source_config = source_metadata.config
    fixed = _select_fields(source_config, FineTuning.FIXED)
    if conflicts := _find_conflicts(overrides, fixed):
        name = conflicts[0]
        raise UsageError(
            f"--{name}={overrides[name]} conflicts with --init_from: {source.path} has --{name}={fixed[name]}. Omit it."
        )
    if overrides.get("model", source_config.model) != source_config.model:
        source_config = Config(model=overrides["model"], **fixed)

    inherited = fixed | _select_fields(source_config, FineTuning.INHERITED)
    inherited = presets.apply_optimizer_defaults(inherited, overrides, _SPECS)
    if source_config.init_from and inherited["learning_rate"] == source_config.learning_rate:
        # A fine-tuned source's learning rate has been scaled already, so start from its preset's.
        preset = Config(model=source_config.model, optimizer=source_config.optimizer, **fixed)
        inherited["learning_rate"] = preset.learning_rate
    run_layer = inherited | {
        "model": source_config.model,
        "total_epoch": _FINE_TUNING_EPOCHS,
        "max_epoch": min(source_config.max_epoch, _FINE_TUNING_EPOCHS // 2),
        "clip_warmup_steps": 0,
    }
    config = Config(layers=DerivedLayers(run=run_layer), **overrides)
    return ResolvedRun(config, vocabulary=Vocabulary.read(source.vocab, source_metadata.extra_symbols), source=source)


def _select_fields(config: Config, policy: FineTuning) -> dict[str, Any]:
    return {name: getattr(config, name) for name, (_, spec) in _SPECS.items() if spec.fine_tuning is policy}


def _find_conflicts(overrides: dict[str, Any], required: dict[str, Any]) -> list[str]:
    """Returns the names of the overrides that differ from `required`. The value `auto` matches any stored choice."""
    return [name for name, value in overrides.items() if name in required and value not in (required[name], "auto")]


def _create_mismatch_error(save_path: object, differences: list[str]) -> UsageError:
    return UsageError(
        f"--save_path={save_path} contains another run: {'; '.join(differences)}. "
        "Omit the conflicting flags to resume it, or choose a new directory."
    )
