"""Lossless subword tokenization by greedy longest match over UTF-8 bytes."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence

from tf_ptb.text.tokenizers.base import CJK, EOS, INVALID_BYTE, NORMALIZATION, SPACE, UNK, Tokenizer
from tf_ptb.text.tokenizers.prefix_index import PrefixIndex
from tf_ptb.utils.memo import Memo

# How vocab.txt writes a space, by tokenizer name.
SPACE_SYMBOLS = {"subword": "▁", "chars": SPACE}
# Every byte that normalized UTF-8 can contain within a line. Each is a token, so no text is out of vocabulary.
FALLBACK_BYTES = [bytes([value]) for value in (*range(0xC0), *range(0xC2, 0xF5)) if value not in b"\r\n"]
# Pre-tokenization: no token spans two chunks, so each distinct chunk is matched only once.
CHUNK_PATTERN = rf"[\n{CJK}]| *[^ \n{CJK}]+| +"
# A longer chunk is split first, since the SavedModel matches its tokens one loop iteration at a time.
MAX_CHUNK_CHARACTERS = 200
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def subword_to_token(subword: str | bytes, tokenizer_name: str) -> str:
    """Returns the vocab.txt spelling of a subword, or of a byte that is no character of the training text."""
    if isinstance(subword, bytes):
        return f"<0x{subword[0]:02X}>"
    return subword.replace(" ", SPACE_SYMBOLS[tokenizer_name])


def token_to_bytes(token: str, tokenizer_name: str) -> bytes:
    if _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(token[3:5])
    return b"\n" if token == EOS else token.replace(SPACE_SYMBOLS[tokenizer_name], " ").encode()


class SubwordTokenizer(Tokenizer):
    """The `subword` tokenizer, or `chars`, whose subwords are single characters."""

    pipeline = NORMALIZATION

    def __init__(self, name: str, tokens: Sequence[str]) -> None:
        self.name = name
        self.token_bytes = [token_to_bytes(token, name) for token in tokens]
        self.unk_id = tokens.index(UNK)
        self.ids_by_bytes = {data: index for index, data in enumerate(self.token_bytes) if index != self.unk_id}
        # Maps each prefix of a token to the id of the longest token that the prefix starts with.
        self.longest_matches: dict[bytes, int] = {}
        for data in self.ids_by_bytes:
            match = self.unk_id
            for end in range(1, len(data) + 1):
                match = self.ids_by_bytes.get(data[:end], match)
                self.longest_matches[data[:end]] = match
        # <unk> matches only a byte that the vocabulary lacks.
        self.match_lengths = [1 if index == self.unk_id else len(data) for index, data in enumerate(self.token_bytes)]
        self.decomposed_tokens = [unicodedata.normalize("NFD", token) for token in tokens]
        self._bytes_by_token = dict(zip(tokens, self.token_bytes, strict=True))
        self._chunk_tokens = Memo(self._tokenize_chunk)

    @functools.cached_property
    def prefix_index(self) -> PrefixIndex:
        """The tokens by their bytes. <unk> starts with no text."""
        return PrefixIndex(
            [INVALID_BYTE if index == self.unk_id else data for index, data in enumerate(self.token_bytes)]
        )

    def tokenize(self, text: str) -> list[str]:
        chunks = re.findall(CHUNK_PATTERN, self.pipeline.apply_steps(text))
        return list(itertools.chain.from_iterable(map(self._chunk_tokens.__getitem__, chunks)))

    def detokenize(self, tokens: list[str]) -> str:
        """Omits bytes that form no character. A string that is not a token stands for itself."""
        data = b"".join([self._bytes_by_token.get(token) or token.encode("utf-8", "replace") for token in tokens])
        return data.decode("utf-8", "ignore")

    def _tokenize_chunk(self, chunk: str) -> list[str]:
        tokens = []
        for offset in range(0, len(chunk), MAX_CHUNK_CHARACTERS):
            data = chunk[offset : offset + MAX_CHUNK_CHARACTERS].encode()
            start = 0
            while start < len(data):
                end = start + 1
                while end < len(data) and data[start : end + 1] in self.longest_matches:
                    end += 1
                token_id = self.longest_matches.get(data[start:end], self.unk_id)
                tokens.append(self.decomposed_tokens[token_id])
                start += self.match_lengths[token_id]
        return tokens
