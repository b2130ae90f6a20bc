"""The object that `tf_ptb.load` returns."""

import functools
import itertools
import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tf_ptb.config import (
    EVALUATION_SPLIT,
    EXPORT_FORMAT,
    PREDICT_TOP_K,
    SUGGEST_TOP_K,
    Config,
    Decoding,
    validate_export_options,
)
from tf_ptb.errors import InputWarning, UsageError
from tf_ptb.inference import token_level
from tf_ptb.inference.bundle import ModelBundle
from tf_ptb.inference.generation import Continuation, Generator, Prediction
from tf_ptb.inference.graph_store import compute_graph_key
from tf_ptb.inference.perplexity import Evaluation, encode_lines, evaluate_stream
from tf_ptb.inference.results import Score, Scores
from tf_ptb.inference.scoring import Scorer, State
from tf_ptb.inference.suggestions import Suggester, Suggestion
from tf_ptb.run_directory import RunDirectory, RunMetadata
from tf_ptb.text.io import files, reading
from tf_ptb.text.io.records import ReadOptions
from tf_ptb.text.normalization import FRAGMENT_PIPELINES
from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.vocabulary import EncodedText
from tf_ptb.utils import paths

if TYPE_CHECKING:
    from tf_ptb.model import LanguageModel

MAX_PROMPT_CHARACTERS = 100_000

type Context = str | State


class RunSource(NamedTuple):
    """The run that a model was loaded from."""

    directory: RunDirectory
    metadata: RunMetadata
    graph_key: str  # Identifies the model.keras that was loaded.


class TrainedModel:
    """A trained model with its tokenizer and vocabulary, on ONNX Runtime.

    It is thread-safe, can be pickled, and keeps working after a fork. Only `network`, `export` and
    `evaluate(adapt=True)` import TensorFlow. A text argument is one string, which may contain line breaks, or an
    iterable of lines.
    """

    def __init__(self, bundle: ModelBundle, config: Config, source: RunSource | None) -> None:
        self.config = config
        self.vocabulary = bundle.vocabulary
        self._bundle = bundle
        self._source = source
        self._tokenizer = bundle.tokenizer
        self._scorer = Scorer(bundle)
        self._generator = Generator(bundle)

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle contains the weights, so it also works on a machine without the run directory.
        return TrainedModel, (self._bundle, self.config, self._source)

    @functools.cached_property
    def network(self) -> LanguageModel:
        """The Keras model. It is a separate copy: changing its weights changes neither scores nor exports."""
        return self._load_network()

    def score(
        self,
        lines: str | Iterable[str],
        context: Context | Iterable[Context] = "",
        eos: bool = True,
        per_word: bool = False,
        *,
        per_token: bool = False,
        separator: str | None = None,
    ) -> Scores:
        """Returns a record for each item of `lines` or, if it is one string, for each of its non-blank lines.

        `context` is the text before each line, or its `State`: either one for all lines, or one per line.
        `separator` goes between them: "" joins them exactly, and None inserts a space if one is due.
        """
        texts = list(reading.split_lines(lines))
        contexts = (
            [context] * len(texts)
            if isinstance(context, str | State) or not isinstance(context, Iterable)
            else list(context)
        )
        _validate_contexts(contexts)
        if len(contexts) != len(texts):
            raise UsageError(
                f"score got {len(texts):,} lines and {len(contexts):,} contexts. Pass one context, or one per line."
            )
        blocks = reading.group_into_blocks(zip(texts, contexts, strict=True), lambda pair: len(pair[0]))
        scores = self._score_pairs(blocks, eos, per_token, per_word, _validate_separator(separator))
        if isinstance(lines, str):
            return Scores(score for score in scores if not reading.is_blank(score.text))
        return Scores(scores)

    def score_blocks(
        self,
        blocks: Iterable[list[str]],
        context: Context = "",
        eos: bool = True,
        per_word: bool = False,
        *,
        per_token: bool = False,
        separator: str | None = None,
    ) -> Iterator[Score]:
        """As `score`, for a stream: yields the records of each list of lines before it requests the next list."""
        _validate_contexts([context])

        def pair_with_context(index: int, block: list[str]) -> list[tuple[str, Context]]:
            if isinstance(block, str):
                raise UsageError(f"The block at index {index:,} must be a list of strings, not str: {block!r:.40}.")
            return [(line, context) for line in reading.split_lines(block)]

        pairs = itertools.starmap(pair_with_context, enumerate(blocks))
        return self._score_pairs(pairs, eos, per_token, per_word, _validate_separator(separator))

    def start(self, context: str = "") -> State:
        """Returns the state at the start of a line, or after `context`."""
        return self._scorer.prefill_contexts([_require_string("context", context)], [self._scorer.initial_state])[0]

    def extend(
        self, origins: State | Sequence[State], texts: Sequence[str], eos: bool = False, *, separator: str | None = None
    ) -> list[State]:
        """Returns the state after each of `texts`, in one batch. `origins` is one state for all, or one per text."""
        if isinstance(texts, str):
            raise UsageError(f"extend takes a list of texts, not the string {texts[:40]!r}.")
        texts = list(reading.require_strings(texts, "text"))
        states = self._list_states(origins, len(texts))
        return self._scorer.extend_states(texts, states, eos, _validate_separator(separator)) if texts else []

    def extend_ids(self, states: State | Sequence[State], id_lists: Iterable[Iterable[int]]) -> list[State]:
        """As `extend`, for lists of token ids."""
        valid_lists = [token_level.validate_ids(ids, len(self.vocabulary)) for ids in id_lists]
        return token_level.extend_states(self._bundle, self._list_states(states, len(valid_lists)), valid_lists)

    def get_next_log_probs(self, states: State | Sequence[State]) -> np.ndarray:
        """Returns the next token's log-probabilities, float32 [N, V], after each of N states."""
        return token_level.compute_next_log_probs(self._bundle, self._list_states(states))

    def perplexity(self, text: str | Iterable[str] | os.PathLike[str] | None = None) -> float:
        """Returns the perplexity of `text`, which may be a Path to read, or else of the run's test split."""
        return self.evaluate(text).perplexity

    def evaluate(
        self,
        text: str | Iterable[str] | os.PathLike[str] | None = None,
        *,
        adapt: bool = False,
        split: str | None = None,
        name: str = "The text",
    ) -> Evaluation:
        """As `perplexity`, but also returns bits per byte and token counts. Errors call the text `name`.

        `adapt` enables dynamic evaluation and a neural cache. They train a copy, so this model does not change.
        Without `text`, `split` selects the run's "test" split, which is the default, or its "valid" split.
        """
        if text is None:
            split = EVALUATION_SPLIT.validate_value("split", EVALUATION_SPLIT.default if split is None else split, str)
            blocks: Iterable[EncodedText] = [self._load_split(split)]
        elif split is not None:
            raise UsageError(f"--split={split} selects text from the run's corpus. Pass either it, or a FILE or text.")
        elif isinstance(text, os.PathLike):
            name = os.fspath(text)
            blocks = encode_lines(self._bundle, files.read_text(text, ReadOptions()))
        else:
            if isinstance(text, str) and os.path.isfile(text):  # noqa: PTH113
                message = f"{text!r} is evaluated as text, although it names a file. To read the file, pass a Path."
                warnings.warn(message, InputWarning, stacklevel=2)
            blocks = encode_lines(self._bundle, reading.split_lines(text))
        if not adapt:
            return evaluate_stream(self._bundle, blocks, name)
        network = self._load_network()
        from tf_ptb.training.evaluation import adaptation

        return evaluate_stream(
            self._bundle, blocks, name, adaptation.create_adaptive_scorer(network), adaptation.CHUNK_LENGTH
        )

    def predict(self, prompt: Context = "", top_k: int = PREDICT_TOP_K.default) -> list[Prediction]:
        """Returns the most probable next tokens, with their probabilities."""
        return self._generator.predict_tokens(
            self._validate_source(prompt), PREDICT_TOP_K.validate_value("top_k", top_k, int)
        )

    def suggest(self, prompt: str = "", top_k: int = SUGGEST_TOP_K.default) -> list[Suggestion]:
        """Returns the most probable words that complete the prompt's last word or, after a space, follow it."""
        return self._suggester.suggest_words(
            _validate_prompt(prompt), SUGGEST_TOP_K.validate_value("top_k", top_k, int)
        )

    def generate(self, prompt: Context = "", **options: Any) -> str:
        """Returns the text that follows `prompt`. The options are the fields of `tf_ptb.config.Decoding`."""
        if options.get("num_samples", 1) != 1:
            raise UsageError(
                f"generate returns one text. For num_samples={options['num_samples']}, call continuations."
            )
        return self.continuations(prompt, **options)[0].text

    def continuations(self, prompt: Context = "", **options: Any) -> list[Continuation]:
        """As `generate`, but returns `num_samples` texts, each with its tokens and log-probability."""
        return self._generator.generate_continuations(self._validate_source(prompt), Decoding(**options))

    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `text`, including those that are out of vocabulary."""
        text = FRAGMENT_PIPELINES[self.vocabulary.text_normalization].apply_steps(_require_string("text", text))
        return [unicodedata.normalize("NFC", token) for token in self._tokenizer.tokenize(text)]

    def detokenize(self, tokens: Iterable[str]) -> str:
        """Returns the text of `tokens`. With `subword` and `chars`, it is the exact inverse of `tokenize`."""
        return self._tokenizer.detokenize(list(reading.require_strings(tokens, "token")))

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, with typographic variants folded. Only a line break gives `<eos>`."""
        return self.vocabulary.tokens_to_ids(self._tokenizer.tokenize(self._fold_text(text)))[0]

    def decode(self, ids: Iterable[int]) -> str:
        return token_level.decode_ids(self._bundle, token_level.validate_ids(ids, len(self.vocabulary)))

    def get_embeddings(self) -> np.ndarray:
        """Returns the input embeddings, float32 [V, E]. Row i belongs to `vocabulary.tokens[i]`.

        In a subword model, a word starts with its space, so look it up with `encode(" word")`, and a rare word is
        several tokens. A model trained with --tokenizer=prose has a row for each word.
        """
        return self._bundle.session.read_embeddings()

    def get_hidden_states(self, text: str) -> np.ndarray:
        """Returns the top layer's output, float32 [T, H], after each id of `encode(text)`, from a line's start."""
        return token_level.compute_hidden_states(self._bundle, self.config, self.encode(text))

    def unknown_words(self, text: str) -> list[str]:
        """Returns the distinct out-of-vocabulary tokens of `text`, which the model scores as `<unk>`."""
        tokens = dict.fromkeys(self._tokenizer.tokenize(self._fold_text(text)))
        return [unicodedata.normalize("NFC", token) for token in tokens if token not in self.vocabulary.ids]

    def unfamiliar_characters(self, text: str) -> list[str]:
        """Returns the distinct printable characters of `text` that the model was not trained on."""
        if not self.vocabulary.has_bytes:
            return []
        characters = filter(str.isprintable, dict.fromkeys(self._tokenizer.pipeline.apply_steps(self._fold_text(text))))
        tokens = (subwords.subword_to_token(character, self._tokenizer.name) for character in characters)
        known_tokens = {*self.vocabulary.tokens, *(self.vocabulary.extra_symbols or ())}
        return [token for token in tokens if token not in known_tokens]

    def export(
        self, output: str | os.PathLike[str] | None = None, format: str = EXPORT_FORMAT.default, quantize: bool = False
    ) -> Path:
        """Writes a SavedModel, ONNX or LiteRT directory, by default inside the run, and returns its path."""
        validate_export_options(format, quantize)
        network = self._load_network()
        from tf_ptb.export.exporter import export_model

        path = self._require_run("export").directory.path / format if output is None else paths.to_local_path(output)
        export_model(network, self._bundle, path, format, quantize)
        return path

    @functools.cached_property
    def _suggester(self) -> Suggester:
        return Suggester(self._scorer)

    def _load_network(self) -> LanguageModel:
        from tf_ptb.utils.tensorflow_setup import import_tensorflow

        source = self._require_run("network, export and --adapt")
        path = source.directory.keras_model
        with path.open("rb") as keras_file:
            if compute_graph_key(keras_file, self.config, len(self.vocabulary)) != source.graph_key:
                raise UsageError(f"{path} has changed since this model was loaded. Call tf_ptb.load again.")
            import_tensorflow()
            from tf_ptb.export.run_files import load_keras_model

            return load_keras_model(keras_file, path, self.config, len(self.vocabulary))

    def _validate_source(self, prompt: Context) -> Context:
        return self._list_states(prompt, 1)[0] if isinstance(prompt, State) else _validate_prompt(prompt)

    def _list_states(self, states: State | Iterable[State], count: int | None = None) -> list[State]:
        """Validates `states`. With a `count`, there must be that many, or one for all."""
        if isinstance(states, State):
            states = [states] * (1 if count is None else count)
        state_list = list(states) if isinstance(states, Iterable) else [states]
        if count not in (None, len(state_list)):
            raise UsageError(f"Got {count:,} texts and {len(state_list):,} states. Pass one state, or one per text.")
        for index, state in enumerate(state_list):
            if not isinstance(state, State):
                raise UsageError(f"The origin at index {index:,} must be a State, not {type(state).__name__}.")
            self._scorer.check_state(state)
        return state_list

    def _fold_text(self, text: str) -> str:
        return self._bundle.joiner.folding.apply_steps(_require_string("text", text))

    def _require_run(self, feature: str) -> RunSource:
        if self._source is None:
            raise UsageError(f"This model was loaded from an ONNX export. For {feature}, load its run directory.")
        return self._source

    def _load_split(self, split: str) -> EncodedText:
        from tf_ptb.text.corpus import load_corpus

        metadata = self._require_run(f"the {split} split, which is evaluated if no FILE or text is passed").metadata
        corpus = load_corpus(self.config, self.vocabulary, version=metadata.corpus_version)
        if corpus.checksums[split] != metadata.checksums.get(split):
            raise UsageError(f"{corpus.name} has changed since the run was trained. Pass a FILE to evaluate.")
        return corpus.get_encoded_split(split)

    def _score_pairs(
        self,
        blocks: Iterable[list[tuple[str, Context]]],
        eos: bool,
        per_token: bool,
        per_word: bool,
        separator: str | None,
    ) -> Iterator[Score]:
        """Scores blocks of (line, context). A context is prefilled once, even if consecutive blocks share it."""
        initial_state = self._scorer.initial_state
        context_states: dict[Context, State] = {}
        line_number = 1
        for block in filter(None, blocks):
            texts, contexts = zip(*block, strict=True)
            context_states = {context: context_states[context] for context in context_states.keys() & contexts}
            context_states[""] = initial_state
            new_contexts = [
                context
                for context in dict.fromkeys(contexts)
                if isinstance(context, str) and context not in context_states
            ]
            if new_contexts:
                new_states = self._scorer.prefill_contexts(new_contexts, [initial_state] * len(new_contexts))
                context_states |= zip(new_contexts, new_states, strict=True)
            states = [context_states[context] if isinstance(context, str) else context for context in contexts]
            yield from self._scorer.score_lines(line_number, texts, states, eos, per_token, per_word, separator)
            line_number += len(block)


def _require_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"The {name} must be a string, not {type(value).__name__}: {value!r:.40}.")
    return value


def _validate_separator(separator: str | None) -> str | None:
    return None if separator is None else _require_string("separator", separator)


def _validate_contexts(contexts: list[Any]) -> None:
    for index, context in enumerate(contexts):
        if not isinstance(context, str | State):
            raise UsageError(
                f"The context at index {index:,} must be a string or a State, not {type(context).__name__}."
            )


def _validate_prompt(prompt: str) -> str:
    if len(_require_string("prompt", prompt)) > MAX_PROMPT_CHARACTERS:
        raise UsageError(
            f"--prompt has {len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Pass only its end."
        )
    return prompt
