"""Folds typographic variants that a model was not trained on to the form that it was trained on."""

import re

from tf_ptb.text.normalization import FRAGMENT_PIPELINES
from tf_ptb.text.tokenizers.pipeline import Pipeline, Rewrite
from tf_ptb.text.vocabulary import Vocabulary

# Variants of several characters. The vocabulary cannot show whether training saw them, so a run records that.
MULTI_CHARACTER_VARIANTS = ("--", "...")
# Each variant, and its substitutes in order of preference.
_DASH_SUBSTITUTES = {
    "\u2010": ["-"],
    "\u2011": ["-", "\u2010"],
    "\u2212": ["-"],
    "–": ["-", "—"],
    "—": ["--", "–", "-"],
    "―": ["—", "--", "-"],
    "--": ["—", "–"],
    "-": ["\u2010", "–"],
}
_OTHER_SUBSTITUTES = {
    "’": ["'"],
    "‘": ["'", "’"],
    "ʼ": ["'", "’"],
    "“": ['"', "«"],
    "”": ['"', "»"],
    "„": ['"', "“"],
    "«": ['"', "“"],
    "»": ['"', "”"],
    "…": ["..."],
    "...": ["…"],
}
# A straight quote's opening and closing substitutes.
_DIRECTIONAL_QUOTES = {"'": [("‘", "’"), ("’", "’")], '"': [("“", "”"), ("«", "»")]}
_BEFORE_OPENING_QUOTE = r"(^|[\s(\[—“‘«])"


def build_folding(tokenizer_name: str, vocabulary: Vocabulary) -> Pipeline:
    """Returns the rewrites that replace each variant that training did not see by one that it did."""
    if vocabulary.text_normalization != "none":
        return FRAGMENT_PIPELINES[vocabulary.text_normalization]
    # The ptb tokenizer folds or drops all of these itself, and prose does so for all but the dashes.
    if tokenizer_name == "ptb" or vocabulary.extra_symbols is None:
        return Pipeline()
    is_known = "\n".join([*vocabulary.tokens, *vocabulary.extra_symbols]).__contains__
    substitutes = _DASH_SUBSTITUTES if tokenizer_name == "prose" else _DASH_SUBSTITUTES | _OTHER_SUBSTITUTES
    rewrites = []
    for variant, candidates in substitutes.items():
        # Three dots are still cheaper than the bytes of an unseen character.
        usable = [text for text in candidates if is_known(text) or (text == "..." and is_known("."))]
        if usable and not is_known(variant):
            rewrites.append(Rewrite(re.escape(variant), usable[0]))
    for quote, pairs in _DIRECTIONAL_QUOTES.items():
        known_pairs = [pair for pair in pairs if all(map(is_known, pair))]
        if known_pairs and not is_known(quote) and tokenizer_name != "prose":
            opening, closing = known_pairs[0]
            rewrites += [Rewrite(_BEFORE_OPENING_QUOTE + quote, rf"\1{opening}"), Rewrite(quote, closing)]
    return Pipeline(*rewrites)
