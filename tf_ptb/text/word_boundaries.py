"""Where words start and end, in any script: for the context's separator, per-word surprisal and autocomplete."""

import re
import unicodedata

from tf_ptb.text.tokenizers.base import CJK

# The contents of character classes, for RE2 and `re` alike.
# Thai, Lao, Myanmar and Khmer put no spaces between words either, but one of their characters is not a word.
UNSPACED = CJK + "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_CLOSING_PUNCTUATION = r",.;:!?%)\]}»›”’…،؛؟۔।॥։።"
_OPENING_PUNCTUATION = r"(\[{«‹“‘„‚¿¡"
_CJK_PUNCTUATION = "\u3001-\u3003\u3008-\u3011\u3014-\u301f\uff01-\uff0f\uff1a-\uff1f"
WORD_JOINERS = "'’-"
_ZERO_WIDTH_JOINERS = "\u200c\u200d"

# Matches two adjacent characters that take no space between them, although they are in different words.
UNSPACED_PAIR_PATTERN = (
    f"[{UNSPACED}{_OPENING_PUNCTUATION}].|.[{_CLOSING_PUNCTUATION}{_CJK_PUNCTUATION}]|[0-9”’…—][{UNSPACED}]"
)
# A word for surprisal: one CJK character with its combining marks, or a run of other non-whitespace characters.
WORD_REGEX = re.compile(rf"[{CJK}][\u0300-\u036f\u3099\u309a\ufe00-\ufe0f]*|[^\s{CJK}]+")
_WORD_END_REGEX = re.compile(rf"[\s{CJK}]")
_UNSPACED_REGEX = re.compile(f"[{UNSPACED}]+")
_CLOSING_PUNCTUATION_REGEX = re.compile(f"[{_CLOSING_PUNCTUATION}]")


def is_word_delimiter(character: str) -> bool:
    """Returns whether `character` ends the word before it, as WORD_REGEX defines words, and needs no end itself."""
    return _WORD_END_REGEX.match(character) is not None


def is_unspaced(text: str) -> bool:
    """Returns whether all of `text` is in scripts that do not mark where a word ends."""
    return _UNSPACED_REGEX.fullmatch(text) is not None


def is_word_character(character: str) -> bool:
    """Returns whether `character` is a letter, digit, mark or joiner of a script that uses spaces."""
    is_alphanumeric = unicodedata.category(character)[0] in "LNM" and not is_unspaced(character)
    return is_alphanumeric or character in WORD_JOINERS + _ZERO_WIDTH_JOINERS


def find_last_word_start(text: str) -> int:
    """Returns the offset of the partial word at the end of `text`, or `len(text)` if there is none."""
    start = len(text)
    # Two hyphens are a dash.
    while start > 0 and is_word_character(text[start - 1]) and not text.endswith("--", 0, start):
        start -= 1
    # A leading quote or hyphen, or an emoji's variation selector, is not part of the word.
    while start < len(text) and unicodedata.category(text[start])[0] not in "LN":
        start += 1
    return start


def needs_space_before_word(text: str) -> bool:
    """Returns whether a word that follows `text` starts with a space: after closing punctuation or an emoji."""
    last_character = text.rstrip("\ufe0e\ufe0f")[-1:]
    if not last_character or last_character in WORD_JOINERS:
        return False
    is_emoji = unicodedata.category(last_character) in ("So", "Sk") and not last_character.isascii()
    is_closing = _CLOSING_PUNCTUATION_REGEX.match(last_character) is not None
    # Chinese and Japanese share some punctuation with scripts that use spaces.
    return (is_emoji or is_closing) and not is_unspaced(text[-2:-1])
