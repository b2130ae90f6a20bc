"""The special tokens, the normalization of all input text, and the tokenizer interface."""

import abc

from tf_ptb.text.tokenizers.pipeline import Operation, Pipeline, Rewrite

EOS = "<eos>"
UNK = "<unk>"
SPACE = "<sp>"
# Chinese and Japanese characters and punctuation, for a character class of RE2 or `re`. Each counts as a word.
CJK = "\u2e80-\u2fdf\u3001-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"
# UTF-8 never contains this byte, so it can delimit texts, and it sorts after every byte of one.
INVALID_BYTE = b"\xff"

# Removes the differences that editors introduce when they save a file. Bits per byte count the resulting bytes.
NORMALIZATION = Pipeline(
    Rewrite(r"\r\n?", "\n"),
    Rewrite("(?m)^\ufeff+", ""),
    Rewrite("[\u00a0\u202f]", " "),
    Rewrite(r"[ \t]+\n", "\n"),
    Operation.NFC,
)


class Tokenizer(abc.ABC):
    name: str
    pipeline: Pipeline  # Applied to a text before it is split into tokens.

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `text`, in NFD. A line break becomes `<eos>`."""

    @abc.abstractmethod
    def detokenize(self, tokens: list[str]) -> str:
        """Returns the text of `tokens`, which are spelled as in the vocabulary."""


def count_token_bytes(tokens: list[str]) -> int:
    """Returns the most bytes of text that `tokens` account for: each with a separator, and `<eos>` as a line feed.

    Bits per byte divide by no more than this, so bytes that a word-level tokenizer drops do not lower them.
    """
    return len("".join(tokens).encode()) + len(tokens) - len(EOS) * tokens.count(EOS)
