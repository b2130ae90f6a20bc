"""The fields of a training run, each with its default, limits and policy, and the order in which they resolve."""

import dataclasses
import functools
import os
from typing import Any

from tf_ptb.config import presets
from tf_ptb.config.field_specs import FineTuning, ValidatedConfig, define_field, get_field_specs, to_dict
from tf_ptb.config.schedule_history import SCHEDULES, parse_schedule_history
from tf_ptb.utils import paths

DEFAULT_ENCODING = "utf-8"
DEFAULT_FIELD = "text"
TEXT_FIELD_HELP = (
    f"The field of JSON, CSV or Parquet that holds the text; empty reads plain lines. Default: {DEFAULT_FIELD}."
)
UTTERANCE_IDS_HELP = "Each line starts with an utterance id, as in Kaldi's text files, which is not part of the text."
MAX_SEED = 2**31 - 1
MAX_VOCAB_SIZE = 1_000_000
_MAX_LAYER_SIZE = 16_384
_MAX_MINUTES = 100_000

_define_run_field = functools.partial(define_field, fine_tuning=FineTuning.IGNORED)
_define_path_field = functools.partial(_define_run_field, default=None, is_path=True, per_worker=True)
_define_model_field = functools.partial(define_field, fine_tuning=FineTuning.FIXED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sources(ValidatedConfig):
    """Where a run's hyperparameters, corpus and initial weights come from, and where it is saved."""

    model: str = _define_run_field(
        "The preset: small, medium and large are the 2014 models, and quick, strong and best are newer.",
        "small",
        choices=presets.PRESETS,
    )
    minutes: float | None = _define_run_field(
        "The wall-clock budget of the whole command; the model size and epochs are planned to fit it.",
        None,
        above=0,
        at_most=_MAX_MINUTES,
    )
    # The corpus may move between resumes, since its checksums are compared.
    data_path: str | os.PathLike | None = _define_path_field(
        "A text file, directory or glob pattern; it may contain train, valid and test splits. Default: Penn Treebank.",
        mutable_on_resume=True,
    )
    save_path: str | os.PathLike | None = _define_path_field(
        "The run directory; an existing run resumes with its stored configuration. Default: a new one under runs/.",
        mutable_on_resume=True,
    )
    init_from: str | os.PathLike | None = _define_path_field(
        "A run to fine-tune: its weights, architecture, tokenizer, vocabulary and hyperparameters are used."
    )
    encoding: str = _define_run_field(
        "The character encoding of the text files.", DEFAULT_ENCODING, mutable_on_resume=True, per_worker=True
    )
    text_field: str | None = _define_run_field(TEXT_FIELD_HELP, None, mutable_on_resume=True)
    utterance_ids: bool = _define_run_field(UTTERANCE_IDS_HELP, False)
    split: str = _define_run_field(
        "Where the validation and test splits come from: blocks spread through the corpus, or its tail.",
        "spread",
        choices=("spread", "tail"),
    )
    shuffle_lines: bool = _define_run_field(
        "The lines are independent: shuffle them, and evaluate each on its own. On by default for a sorted list.", False
    )
    text_normalization: str = _define_model_field(
        "speech lowercases all text and removes its punctuation, as recognizers do, in training and in inference.",
        "none",
        choices=("none", "speech"),
    )
    tokenizer: str = _define_model_field(
        "The tokenizer; auto selects ptb or words for pre-tokenized text, and subword (BPE) otherwise.",
        "auto",
        choices=("auto", "subword", "ptb", "words", "prose", "chars"),
    )
    vocab_size: int = _define_model_field("The maximum vocabulary size.", 10_000, at_least=3, at_most=MAX_VOCAB_SIZE)
    vocab_file: str | os.PathLike | None = _define_path_field(
        "A file that fixes the vocabulary and its ids: one token per line, or a token and its id."
    )

    @property
    def uses_subwords(self) -> bool:
        return self.tokenizer in ("subword", "chars")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(ValidatedConfig):
    """The layers of a model, and their sizes."""

    cell: str = _define_model_field(
        "The recurrent cell; cifg is an LSTM with coupled input and forget gates, and rnn is an Elman cell.",
        "lstm",
        choices=("lstm", "cifg", "gru", "rnn"),
    )
    hidden_size: int = _define_model_field(
        "The hidden state size of each recurrent layer.", at_least=1, at_most=_MAX_LAYER_SIZE, is_planned=True
    )
    embedding_size: int = _define_model_field(
        "The size of the input and output embeddings; 0 means hidden_size, and another size adds a linear projection.",
        0,
        at_least=0,
        at_most=_MAX_LAYER_SIZE,
        is_planned=True,
    )
    num_layers: int = _define_model_field("The number of recurrent layers.", 2, at_least=1, at_most=32)
    tie_weights: bool = _define_model_field("Weight tying: the softmax uses the embedding matrix as its kernel.", False)
    gate_outputs: bool = _define_model_field(
        "Input-to-output gate: the input embedding gates the top layer's output.", False, is_planned=True
    )
    adaptive_softmax: int = _define_model_field(
        "The head size of an adaptive softmax; 0 means a full softmax.", 0, at_least=0, at_most=MAX_VOCAB_SIZE
    )

    @property
    def effective_embedding_size(self) -> int:
        return self.embedding_size or self.hidden_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regularization(ValidatedConfig):
    """Dropout and penalties in training. The defaults disable them all."""

    keep_prob: float = define_field(
        "The keep probability of dropout on activations: 1 minus the dropout rate.",
        1.0,
        above=0,
        at_most=1,
        is_planned=True,
    )
    keep_words: float = define_field(
        "The keep probability of embedding dropout, which drops whole token types.",
        1.0,
        above=0,
        at_most=1,
        is_planned=True,
    )
    keep_recurrent: float = define_field(
        "The keep probability of DropConnect on the recurrent kernel.", 1.0, above=0, at_most=1, is_planned=True
    )
    lock_dropout: bool = define_field(
        "Variational dropout: one mask per sequence for the whole BPTT window.", False, is_planned=True
    )
    activation_penalty: float = define_field(
        "Activation regularization: the weight of the top layer's mean squared output in each token's loss.",
        0.0,
        at_least=0,
        is_planned=True,
    )
    embedding_penalty: float = define_field(
        "L2 regularization: the weight of the embedding's sum of squares in each token's loss.",
        0.0,
        at_least=0,
        is_planned=True,
    )


@dataclasses.dataclass(frozen=True)
class DerivedLayers:
    """Field values that tf_ptb derives. They take precedence over the preset, but never over a user's override."""

    run: dict[str, Any] = dataclasses.field(default_factory=dict)  # From the resumed or fine-tuned run.
    corpus: dict[str, Any] = dataclasses.field(default_factory=dict)  # Defaults that depend on the corpus.
    plan: dict[str, Any] = dataclasses.field(default_factory=dict)  # From the compute or time budget.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Regularization, Architecture, Sources):
    """The configuration of a run. The keyword arguments are the user's `overrides`; all other fields are resolved."""

    unigram_bias: bool = define_field("Initialize the softmax bias to the unigram log-probabilities.", False)
    svd_embedding: bool = define_field(
        "Initialize the embedding from an SVD of the training split's co-occurrence counts.", False
    )
    init_scale: float = define_field(
        "Weights are initialized uniformly in [-init_scale, init_scale].", above=0, at_most=100
    )
    hide_rare_words: bool = define_field(
        "Replace words that occur once by <unk> in alternate epochs. On by default if a word corpus has few <unk>.",
        False,
    )
    reset_at_lines: bool = define_field(
        "Zero the hidden state when a BPTT window starts a line, as scoring does. On by default for raw text.", False
    )
    batch_size: int = define_field(
        "The number of sequences in a batch, over all devices and workers.",
        20,
        at_least=1,
        at_most=65_536,
        is_planned=True,
    )
    num_steps: int = define_field(
        "The BPTT length: the tokens of each sequence in a batch.", at_least=1, at_most=65_536
    )
    optimizer: str = define_field(
        "The optimizer; muon updates the hidden matrices with Muon and the other weights with AdamW.",
        "sgd",
        choices=("sgd", "adamw", "muon"),
    )
    # Mutable, so that a diverged run can resume at a lower learning rate.
    learning_rate: float = define_field(
        "The learning rate before decay.", 1.0, above=0, mutable_on_resume=True, is_planned=True
    )
    weight_decay: float = define_field(
        "Decoupled weight decay of adamw and muon, on all weights but the biases.",
        0.0,
        at_least=0,
        at_most=100,
        is_planned=True,
    )
    beta_1: float = define_field("AdamW's decay rate for the first moment.", 0.9, at_least=0, at_most=0.9999)
    beta_2: float = define_field("AdamW's decay rate for the second moment.", 0.999, at_least=0, at_most=0.9999)
    average_weights: bool = define_field(
        "Validate and export a polynomial-decay average of the weights, unless the last weights validate better.", False
    )
    schedule: str = define_field(
        "The learning rate schedule; linear is constant for 30% of the run and then decays to zero.",
        "staircase",
        choices=SCHEDULES,
    )
    lr_decay: float = define_field("The staircase's decay factor for each epoch after max_epoch.", above=0, at_most=1)
    max_epoch: int = define_field("The number of epochs before the staircase starts to decay.", at_least=0)
    total_epoch: float = define_field(
        "The number of epochs, which may be fractional.",
        above=0,
        at_most=1_000_000,
        mutable_on_resume=True,
        is_planned=True,
    )
    schedule_history: str = _define_run_field(
        "The plans that a --minutes run replaced, as its config.json records them, to repeat its learning rates.", ""
    )
    permute_segments: bool = _define_run_field(
        "Read each row in 1,000-token segments from all over it. On by default if total_epoch starts below 1.", False
    )
    tuned_for_tokens: int = define_field(
        "The corpus size that the preset is tuned for; it is rescaled for any other size. 0 disables rescaling.",
        0,
        at_least=0,
    )
    max_grad_norm: float = define_field("Gradients are clipped to this global norm.", above=0)
    clip_warmup_steps: int = define_field(
        "The number of steps over which the clipping norm rises from half of max_grad_norm.", 0, at_least=0
    )
    max_steps: int | None = _define_run_field(
        "Stop after this many steps, then validate, test and export.", None, at_least=1, mutable_on_resume=True
    )
    seed: int = _define_run_field("The random seed of initialization and dropout.", 0, at_least=0, at_most=MAX_SEED)
    precision: str = _define_run_field(
        "The dtype of matmuls in training; auto is bfloat16 if the CPU supports it.",
        "auto",
        choices=("auto", "float32", "bfloat16"),
        mutable_on_resume=True,
    )
    checkpoint_seconds: float = _define_run_field(
        "The interval between checkpoints within an epoch.", 120.0, at_least=0, mutable_on_resume=True, per_worker=True
    )
    test_each_epoch: bool = _define_run_field(
        "Also log test perplexity after each epoch.", False, mutable_on_resume=True, per_worker=True
    )

    layers: DerivedLayers = dataclasses.field(default=DerivedLayers(), repr=False, compare=False)
    overrides: dict[str, Any] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        """Resolves every field. This is the only definition of precedence, from lowest to highest:

        field defaults, preset, optimizer and cell files, stored or source run, corpus defaults, budget plan, overrides.
        """
        specs = get_field_specs(self)
        overrides = to_dict(self)
        object.__setattr__(self, "overrides", overrides)

        upper_layers = self.layers.run | self.layers.corpus | self.layers.plan
        # --tokenizer=auto asks for the choice of the run or corpus layer, so it does not override them.
        upper_layers |= {name: value for name, value in overrides.items() if (name, value) != ("tokenizer", "auto")}
        preset = presets.read_preset(upper_layers, specs)
        preset = presets.apply_optimizer_defaults(preset, upper_layers, specs)
        self._assign_fields(preset | upper_layers)

        parse_schedule_history(self.schedule_history)
        for name, (_, spec) in specs.items():
            if spec.is_path and getattr(self, name) is not None:
                paths.to_local_path(getattr(self, name))  # Rejects a URL or an empty path.

    def replace(self, **overrides: Any) -> Config:
        """Returns a copy with more overrides. The other fields are resolved again, so they follow a new preset."""
        return Config(layers=self.layers, **self.overrides | overrides)

    def apply_corpus_defaults(self, **values: Any) -> Config:
        """Returns a copy with `values` added to the corpus layer."""
        return Config(layers=dataclasses.replace(self.layers, corpus=self.layers.corpus | values), **self.overrides)

    def apply_plan(self, **values: Any) -> Config:
        """Returns a copy with `values` added to the plan layer."""
        return Config(layers=dataclasses.replace(self.layers, plan=self.layers.plan | values), **self.overrides)
