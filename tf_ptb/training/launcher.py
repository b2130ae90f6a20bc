"""Sets up a run: its configuration, corpus, model, run directory and, in a cluster, each worker's role."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import tensorflow as tf

from tf_ptb.config import Architecture, Config, Regularization
from tf_ptb.config.schema import DerivedLayers
from tf_ptb.errors import UsageError
from tf_ptb.export import ownership
from tf_ptb.model import LanguageModel, keras_file, memory
from tf_ptb.model.svd_embedding import compute_svd_embedding
from tf_ptb.run_directory import Results, RunDirectory, RunMetadata
from tf_ptb.text.batches import Batches
from tf_ptb.text.corpus import Corpus, load_corpus
from tf_ptb.text.vocabulary import Vocabulary
from tf_ptb.training import run_config
from tf_ptb.training.budget.planning import Planner, is_scalable
from tf_ptb.training.budget.scheduling import EpochScheduler, TimeBudget, plan_timed_run
from tf_ptb.training.distributed.replicas import ReplicatedTrainingLoop, create_local_strategy
from tf_ptb.training.distributed.workers import Cluster, count_workers, join_cluster
from tf_ptb.training.loop import Schedule, TrainingLoop
from tf_ptb.training.precision import resolve_precision
from tf_ptb.training.reporting import config_warnings
from tf_ptb.training.reporting.console import ConsoleReporter
from tf_ptb.training.run_config import ResolvedRun
from tf_ptb.training.trainer import Trainer
from tf_ptb.utils import tensorflow_setup

# For a vocabulary that was not built from the corpus.
_MAX_OOV_RATE = 0.5


@dataclasses.dataclass(frozen=True)
class TrainingSetup:
    """The resolved config, corpus and training loop of one worker."""

    config: Config  # With all layers resolved.
    corpus: Corpus
    loop: TrainingLoop
    epoch_scheduler: EpochScheduler | None = None


def launch_training(config: Config, quiet: bool, start_time: float) -> Results:
    """Trains in this process alone, or as the chief or a worker of the cluster in TF_CONFIG."""
    console = ConsoleReporter(quiet)
    with tensorflow_setup.translate_resource_errors(memory.TRAINING_HINT):
        worker_count = count_workers()
        if worker_count == 1:
            return _run_single_process(config, console, start_time)
        console.print_message(f"Waiting for all {worker_count} workers in TF_CONFIG.")
        with join_cluster() as cluster:
            if cluster.is_chief:
                return _run_chief(cluster, config, console, start_time)
            return _run_worker(cluster, config, console)


def prepare_training(
    run: ResolvedRun, strategy: tf.distribute.Strategy, console: ConsoleReporter, budget: TimeBudget | None = None
) -> TrainingSetup:
    """Loads the corpus, applies the corpus and plan layers to a new run's configuration, and builds the model."""
    with console.show_progress_bar("reading"):
        corpus = load_corpus(run.config, run.vocabulary, console.report_tokenizing, run.corpus_version)
    build_loop = functools.partial(_build_loop, run, corpus, strategy)
    if run.is_resumed:
        return TrainingSetup(run.config, corpus, build_loop(run.config))

    config = run_config.apply_corpus_defaults(run.config, corpus, strategy.num_replicas_in_sync)
    if is_scalable(config):
        corpus.require_min_tokens(config.num_steps + 1)
    planner = Planner(corpus.counts["train"], strategy.num_replicas_in_sync)
    if budget is None:
        config = _fix_data_order(planner.rescale_preset(config))
        return TrainingSetup(config, corpus, build_loop(config))
    with console.show_progress_bar("profiling"):
        plan = plan_timed_run(budget, config, corpus, planner, build_loop)
    console.print_row("plan", plan.summary)
    return TrainingSetup(_fix_data_order(plan.config), corpus, plan.loop, plan.epoch_scheduler)


@contextlib.contextmanager
def open_trainer(
    run: ResolvedRun, setup: TrainingSetup, console: ConsoleReporter, start_time: float, cluster: Cluster | None = None
) -> Iterator[Trainer]:
    """Locks the run directory, prints the header and writes config.json and vocab.txt. Only the chief calls it."""
    config = setup.config
    corpus = setup.corpus
    run_config.check_corpus_is_unchanged(run, corpus.checksums)
    if config.save_path is None:
        run_directory = RunDirectory.create_unique(config.model)
    else:
        run_directory = RunDirectory(config.save_path)
    with run_directory.acquire_lock():
        ownership.check_output_directory(run_directory.saved_model, "saved_model")
        console.print_header(corpus, config, setup.loop, run_directory)
        if not run.is_resumed:
            warnings = corpus.notices + config_warnings.find_ignored_flags(config, corpus.is_presplit)
            warnings += config_warnings.get_config_warnings(config, len(corpus.vocabulary))
            for warning in warnings:
                console.print_message(warning)
        trainer = Trainer(
            config, setup.loop, corpus, run_directory, console, start_time, setup.epoch_scheduler, cluster
        )
        earlier_overrides = run.stored.overrides if run.stored else {}
        run_directory.write_metadata(
            RunMetadata(
                config,
                corpus.checksums,
                earlier_overrides | config.overrides,
                corpus.version,
                corpus.vocabulary.extra_symbols,
            )
        )
        corpus.vocabulary.write(run_directory.vocab)
        with trainer:
            yield trainer


def _fix_data_order(config: Config) -> Config:
    """Chooses the order once, so that a later change of `total_epoch` cannot repeat or skip text."""
    return config.apply_plan(permute_segments=config.total_epoch < 1)


def _run_single_process(config: Config, console: ConsoleReporter, start_time: float) -> Results:
    run = _resolve_and_report_run(config, console)
    budget = None
    if run.config.minutes and not run.is_resumed:
        budget = TimeBudget(run.config.minutes, start_time)
    setup = prepare_training(run, create_local_strategy(run.config.batch_size), console, budget)
    with open_trainer(run, setup, console, start_time) as trainer:
        return trainer.train()


def _run_chief(cluster: Cluster, config: Config, console: ConsoleReporter, start_time: float) -> Results:
    with cluster.broadcast_failures():
        run = _resolve_and_report_run(config, console)
        if run.config.minutes and not run.is_resumed:
            raise UsageError(
                f"--minutes={run.config.minutes:g} plans for one machine. With several workers, choose a --model."
            )
        cluster.broadcast_message(
            {
                "run_layer": run.config.layers.run,
                "overrides": run.config.overrides,
                "is_resumed": run.is_resumed,
                "corpus_version": run.corpus_version,
                "tokens": run.vocabulary.tokens if run.vocabulary else None,
            }
        )
        setup = prepare_training(run, cluster.strategy, console)
    cluster.check_workers_agree(setup.config, setup.loop.model.precision, setup.corpus.checksums)
    with cluster.broadcast_failures(), open_trainer(run, setup, console, start_time, cluster) as trainer:
        results = trainer.train()
    cluster.broadcast_message(dataclasses.asdict(results))
    cluster.wait_for_exit_barrier()
    return results


def _run_worker(cluster: Cluster, config: Config, console: ConsoleReporter) -> Results:
    """Runs the steps that the chief announces. Only the chief has the run directory, so it resolves the run."""
    message = cluster.receive_message()
    with cluster.broadcast_failures():
        local_overrides = dict(config.overrides)
        if local_overrides.get("tokenizer") == "auto":
            del local_overrides["tokenizer"]
        run = ResolvedRun(
            Config(layers=DerivedLayers(run=message["run_layer"]), **message["overrides"] | local_overrides),
            is_resumed=message["is_resumed"],
            corpus_version=message["corpus_version"],
            vocabulary=Vocabulary(message["tokens"]) if message["tokens"] else None,
        )
        setup = prepare_training(run, cluster.strategy, console)
    loop = setup.loop
    cluster.check_workers_agree(setup.config, loop.model.precision, setup.corpus.checksums)
    console.print_message("Training as a worker. The chief reports progress and writes the run directory.")

    schedule = Schedule(setup.config, loop.batches.steps_per_epoch)
    step = cluster.synchronize_training_state(loop)
    if step < schedule.last_step:
        loop.warm_up()
    while step < schedule.last_step:
        step_metrics = loop.train_steps(schedule, step, cluster.receive_message())
        step += len(step_metrics.losses)
    results = Results(**cluster.receive_message())
    cluster.wait_for_exit_barrier()
    return results


def _resolve_and_report_run(config: Config, console: ConsoleReporter) -> ResolvedRun:
    run = run_config.resolve_run(config)
    run_config.check_optimizer_flags(run.config)
    if run.stored and run.stored.config.learning_rate != run.config.learning_rate:
        console.print_message(
            f"--learning_rate changes from {run.stored.config.learning_rate} to {run.config.learning_rate}."
        )
    if run.is_resumed and config.minutes:
        console.print_message("--minutes has no effect on a resumed run, which keeps its stored --total_epoch.")
    return run


def _build_loop(run: ResolvedRun, corpus: Corpus, strategy: tf.distribute.Strategy, config: Config) -> TrainingLoop:
    """Builds the model, with fresh or fine-tuning weights, and its training loop."""
    corpus.require_min_tokens(config.batch_size * (config.num_steps + 1))
    oov_rate = corpus.get_oov_rate("train")
    if run.source and oov_rate > _MAX_OOV_RATE:
        raise UsageError(
            f"{oov_rate:.0%} of the words of {corpus.name} are unknown to --init_from={run.source.path}, and the "
            f"limit is {_MAX_OOV_RATE:.0%}. Omit --init_from, or start from a subword model."
        )
    if config.vocab_file and oov_rate > _MAX_OOV_RATE:
        raise UsageError(
            f"{oov_rate:.0%} of the words of {corpus.name} are not in --vocab_file={config.vocab_file}, and the limit "
            f"is {_MAX_OOV_RATE:.0%}. Check that the case and the tokenizer ({corpus.tokenizer.name}) match it."
        )
    replica_count = strategy.num_replicas_in_sync
    if config.batch_size % replica_count:
        raise UsageError(f"--batch_size={config.batch_size} must be a multiple of the {replica_count} replicas.")
    vocab_size = len(corpus.vocabulary)
    precision = resolve_precision(config.precision).name
    memory.require_memory_to_train(config, vocab_size)

    masks_singletons = config.hide_rare_words and not corpus.vocabulary.has_bytes
    batches = Batches(
        corpus.ids["train"], config.batch_size, config.num_steps, corpus.mask_singletons if masks_singletons else None
    )
    loop_class = ReplicatedTrainingLoop if replica_count > 1 else TrainingLoop
    with strategy.scope():
        model = LanguageModel(
            vocab_size,
            Architecture.from_config(config),
            Regularization.from_config(config),
            config.batch_size,
            precision,
        )
        loop = loop_class(model, batches, config, corpus.vocabulary.eos_id)
    if run.source:
        keras_file.load_weights(model, run.source.keras_model)
    elif not run.is_resumed:
        _initialize_weights(model, config, corpus)
    return loop


def _initialize_weights(model: LanguageModel, config: Config, corpus: Corpus) -> None:
    token_counts = corpus.counts["train"]
    embedding = None
    if config.svd_embedding:
        embedding = compute_svd_embedding(
            corpus.ids["train"], token_counts, config.effective_embedding_size, config.seed
        )
    model.initialize_weights(config.init_scale, config.seed, token_counts if config.unigram_bias else None, embedding)
