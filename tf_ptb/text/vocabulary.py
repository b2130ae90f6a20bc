"""The mapping between tokens and ids."""

import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_ptb.errors import UsageError
from tf_ptb.text import oov_model
from tf_ptb.text.tokenizers.base import EOS, UNK
from tf_ptb.utils import array_ops, atomic

_CONTINUATION_BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(0x80, 0xC0)]


class TextStats(NamedTuple):
    """What perplexity and bits per byte need to know about a text, in addition to its ids."""

    byte_count: int  # At most the bytes that the tokens account for.
    spelling_log_prob: float  # Of all its out-of-vocabulary words.
    first_spelling_log_prob: float  # Of its first token, which perplexity excludes.
    train_overlap: float = 0.0  # The fraction of a held-out split that also occurs in the training split.
    text_sha256: str = ""  # Of a held-out split's normalized text.


class EncodedText(NamedTuple):
    ids: np.ndarray  # int32 [tokens]
    stats: TextStats


class Vocabulary:
    """A list of tokens that includes `<unk>` and `<eos>`. A token's id is its index.

    `extra_symbols` are the characters and typographic variants that training saw although they are not tokens, or
    None if that is not known. `text_normalization` is the flag that the training text was read with.
    """

    def __init__(
        self, tokens: Sequence[str], extra_symbols: Iterable[str] | None = (), text_normalization: str = "none"
    ) -> None:
        self.text_normalization = text_normalization
        self.extra_symbols = None if extra_symbols is None else tuple(sorted(extra_symbols))
        self.tokens = list(tokens)
        self.unk_id = self.tokens.index(UNK)
        self.eos_id = self.tokens.index(EOS)
        # The keys are in NFD, as tokenizers return them.
        self.ids = {unicodedata.normalize("NFD", token): index for index, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise ValueError(f"only {len(self.ids):,} of the {len(self.tokens):,} tokens are distinct")
        # Only subword vocabularies have byte tokens, and with those no text is out of vocabulary.
        self.has_bytes = all(token in self.ids for token in _CONTINUATION_BYTE_TOKENS)

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokens, self.extra_symbols, self.text_normalization)

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], max_size: int, fixed_tokens: Sequence[str] = ()) -> Vocabulary:
        """Keeps the most frequent tokens, or else `fixed_tokens`, sorted by descending count and then by spelling."""

        def get_sort_key(token: str) -> tuple[int, str]:
            return -counts.get(token, 0), token

        special_tokens = [UNK, EOS]
        words = sorted(
            (token for token, count in counts.items() if count and token not in special_tokens), key=get_sort_key
        )
        tokens = fixed_tokens or words[: max_size - len(special_tokens)] + special_tokens
        return cls(sorted(tokens, key=get_sort_key))

    @classmethod
    def read(cls, path: Path, extra_symbols: Iterable[str] | None = (), text_normalization: str = "none") -> Vocabulary:
        try:
            return cls(
                path.read_text(encoding="utf-8").removesuffix("\n").split("\n"), extra_symbols, text_normalization
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} is missing or corrupt ({error}). Restore it from a backup.") from None

    def write(self, path: Path) -> None:
        atomic.write_text(path, "".join(token + "\n" for token in self.tokens))

    def tokens_to_ids(self, tokens: Sequence[str]) -> tuple[list[int], np.ndarray]:
        """Returns the ids of N tokens from a tokenizer, and their spelling log-probabilities, float32 [N].

        Those are negative for the out-of-vocabulary tokens, and 0 for all others.
        """
        ids: list[Any] = list(map(self.ids.get, tokens))
        spelling_log_probs = np.zeros(len(ids), np.float32)
        if None in ids:
            oov_indices = [index for index, token_id in enumerate(ids) if token_id is None]
            for index in oov_indices:
                ids[index] = self.unk_id
            if not self.has_bytes:
                data = oov_model.join_words(tokens[index] for index in oov_indices)
                spelling_log_probs[oov_indices] = oov_model.compute_spelling_log_probs(
                    array_ops, self.bigram_log_probs, data, len(oov_indices)
                )
        return ids, spelling_log_probs

    def ids_to_tokens(self, ids: Sequence[int]) -> list[str]:
        return [self.tokens[token_id] for token_id in ids]

    @functools.cached_property
    def bigram_log_probs(self) -> np.ndarray:
        """The table of the out-of-vocabulary model, float32 [256, 256]."""
        return oov_model.estimate_bigram_log_probs(token for token in self.ids if token and token not in (UNK, EOS))
