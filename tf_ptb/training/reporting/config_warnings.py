"""Warnings about the user's flags, printed after the header. Does not import TensorFlow."""

from tf_ptb.config import Config

_LARGE_VOCAB_SIZE = 50_000


def find_ignored_flags(config: Config, is_presplit: bool) -> list[str]:
    """Returns a warning for each flag in `config.overrides` that has no effect."""
    ignored_flags_by_cause: dict[str, list[str]] = {}
    if config.optimizer == "sgd":
        ignored_flags_by_cause["--optimizer=sgd"] = ["beta_1", "beta_2"]
    if config.schedule == "linear":
        ignored_flags_by_cause["--schedule=linear"] = ["lr_decay", "max_epoch"]
    if config.keep_prob == 1:
        ignored_flags_by_cause["--keep_prob=1"] = ["lock_dropout"]
    if config.uses_subwords:
        ignored_flags_by_cause[f"--tokenizer={config.tokenizer}"] = ["hide_rare_words"]
    if is_presplit:
        ignored_flags_by_cause["a pre-split corpus"] = ["split"]
    if config.vocab_file:
        ignored_flags_by_cause["--vocab_file"] = ["vocab_size"]
    if config.init_from:
        ignored_flags_by_cause["--init_from"] = ["init_scale", "unigram_bias", "svd_embedding", "tuned_for_tokens"]
    return [
        f"--{name} has no effect with {cause}."
        for cause, names in ignored_flags_by_cause.items()
        for name in names
        if name in config.overrides
    ]


def get_config_warnings(config: Config, vocab_size: int) -> list[str]:
    """Returns warnings if --vocab_size, --adaptive_softmax or the default --model is a poor fit for the corpus.

    `vocab_size` is the actual vocabulary size, whereas `config.vocab_size` is the requested maximum.
    """
    warnings = []
    if vocab_size > config.vocab_size and not (config.vocab_file or config.init_from):
        warnings.append(
            f"--vocab_size={config.vocab_size} is too small, so the vocabulary has {vocab_size:,} tokens: "
            "each byte needs a token to avoid out-of-vocabulary text."
        )
    if vocab_size > _LARGE_VOCAB_SIZE and not config.adaptive_softmax:
        warnings.append(
            f"With a vocabulary of {vocab_size:,} tokens, --adaptive_softmax=2000 trains several times as fast."
        )
    uses_default_preset = config.overrides.keys().isdisjoint({"model", "minutes", "init_from"})
    if config.data_path and uses_default_preset:
        warnings.append(
            "The default preset has the 2014 hyperparameters for PTB. "
            "--minutes=5 selects them for your corpus and time budget."
        )
    return warnings
