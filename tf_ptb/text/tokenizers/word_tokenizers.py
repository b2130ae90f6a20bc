"""Word-level tokenizers, defined as lists of RE2 rewrites. They preserve words, but not all whitespace."""

import dataclasses
import re

from tf_ptb.text.io import reading
from tf_ptb.text.tokenizers.base import EOS, UNK, Tokenizer
from tf_ptb.text.tokenizers.pipeline import Operation, Pipeline, Rewrite, Step

# Text counts as pretokenized only if more than 1 in this many tokens is detached punctuation or <unk>.
_MAX_TOKENS_PER_INDICATOR = 1000
# Detached punctuation must also outnumber attached punctuation by more than this factor.
_MIN_DETACHED_RATIO = 2

_SPECIAL_TOKEN_PATTERN = f"{EOS}|{UNK}"
# Scripts that are written without spaces between words.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_CHARACTER = rf"[{_UNSPACED_SCRIPTS}\x{{3000}}-\x{{30ff}}\x{{ff00}}-\x{{ffef}}]"
_ALNUM = rf"(?:[^\PL{_UNSPACED_SCRIPTS}]|[\pN\pM_\x{{200c}}\x{{200d}}])"
# A character with its combining marks, or with the rest of its Hangul syllable or emoji sequence.
_GRAPHEME = r"\S(?:[\pM\x{1160}-\x{11ff}\x{1f3fb}-\x{1f3ff}]|\x{200d}\p{So})*"
CLITICS = ("n't", "'s", "'m", "'d", "'re", "'ve", "'ll")
_CLITIC = rf"(?:{'|'.join(CLITICS)})\b"
_ABBREVIATIONS = (
    "adm ala ariz aug bros calif cie co col colo conn corp cos dec del dr etc feb fla ga gen gov ill inc ind "
    "jan jr kan ky ltd mass md messrs mich minn mo mr mrs ms neb nev no nov oct okla ore pa prof rep rev sen "
    "sens sept sr st tenn va vs wash wis"
).replace(" ", "|")


def build_split_rewrite(*alternatives: str) -> Rewrite:
    """Returns a rewrite that pads each token with spaces. Earlier patterns in `alternatives` take precedence."""
    return Rewrite("|".join([_SPECIAL_TOKEN_PATTERN, *alternatives, _GRAPHEME]), r" \0 ", is_word_local=True)


CLEANUP_STEPS: list[Step] = [
    Rewrite(f"[{reading.INVISIBLE}]", ""),
    Rewrite(r"\r\n?", "\n"),
    Rewrite(r"[^\P{Z} ]|[^\P{Cc}\n]", " "),
    Rewrite(r" +\n", "\n"),
    Rewrite("\n", EOS.join("\x01\x01")),  # \x01 is a token boundary that is distinct from a space in the text.
    # Last, because removing an invisible character can make two combining marks adjacent.
    Operation.NFD,
]
BOUNDARY_REWRITE = Rewrite(r"\x01", " ")
_TYPOGRAPHY_REWRITES = [
    Rewrite(r"(\pL\pM*)[’ʼ´`](\pL)", r"\1'\2"),
    Rewrite(r"[\x{2010}\x{2011}]", "-"),
    Rewrite(r"\.\.\.", "…"),
    Rewrite("ﬀ", "ff"),
    Rewrite("ﬁ", "fi"),
    Rewrite("ﬂ", "fl"),
]

_PROSE_REWRITES = [
    BOUNDARY_REWRITE,
    *_TYPOGRAPHY_REWRITES,
    # Convert straight quotes to curly quotes, so that detokenization can distinguish opening from closing quotes.
    Rewrite(r"(^|[ (\[—“‘：]|--)\"", r"\1“"),
    Rewrite(r"(^|[ (\[—“‘：]|--)'", r"\1‘"),
    Rewrite('"', "”"),
    build_split_rewrite(r"\d+(?:[.,:]\d+)+", r"(?:[A-Za-z]\.){2,}", rf"{_ALNUM}+(?:['-]{_ALNUM}+)*", "--+"),
    Rewrite(" ' ", " ’ "),
]

# Each of these rules requires an uppercase letter. PTB's only uppercase token is N, so they leave PTB unchanged.
_PTB_CASED_REWRITES = [
    Rewrite(r"([A-MO-Z][^\x01]*?\b(?:ill|mass|no|ore|wash))\.", r"\1"),
    Rewrite(r"\b([a-z]+ I)\.", r"\1"),
    Rewrite(r"\bNo\.( *(?:[^ \d]|$))", r"No \1"),
    Rewrite(r"\b(Mrs?|Ms|Dr|Jr|Inc|Corp|Ltd|U\.[SK])([^\w.]|$)", r"\1.\2"),
]
_PTB_REWRITES = [
    BOUNDARY_REWRITE,
    *_TYPOGRAPHY_REWRITES,
    Rewrite("[‘’]", "'"),
    Rewrite("''|_", " "),
    Rewrite(r"\pM", ""),
    Rewrite(r"[^\P{Nd}0-9]", "0"),
    Rewrite("£", "#"),
    Rewrite(r"\bcannot\b", "can not"),
    Rewrite(rf"([\w.])({_CLITIC})", r"\1 \2"),
    Rewrite(r"(\w)/(\w)", r"\1\\/\2"),
    build_split_rewrite(
        _CLITIC,
        r"'\d0s\b",
        r"(?:\\\*)+",
        r"[a-z]{1,2}\$",
        rf"(?:non-)?(?:{_ABBREVIATIONS}|(?:[a-z]\.)*[a-z])\.\B(?:-\w+)*",
        r"\d+(?:[,:]\d+)+(?:\.\d+)?(?:-\w+)*",
        rf"'?{_ALNUM}+(?:(?:[-&']|\\/){_ALNUM}+|\.(?:\d+|[a-z]\b))*",
    ),
    # Remove quotes, like all other punctuation, but keep the apostrophe of a clitic.
    Rewrite(r" '(s|m|d|re|ve|ll|\d0s) ", " \x01\\1 "),
    Rewrite(r" '(\S[^'<]*) ' ", r" \1 "),
    Rewrite(r" '(\S)", r" \1"),
    Rewrite(r"\x01", "'"),
    Rewrite(r" [^\pL\pN $#&%'] ", " "),
    Rewrite(r" (?:n|%|\d+(?:(?:[.,:-]|\\/)\d+)*) ", " N "),
]

_WORD_JOIN_REWRITES = [
    Rewrite(f" ?{EOS} ?", "\n"),
    Rewrite(rf" ({_CLITIC})", r"\1"),
    Rewrite(r'" (.*?) "', r'"\1"'),
    Rewrite(" @([-.,])@ ", r"\1"),  # WikiText's escapes for word-internal punctuation.
    Rewrite(" ?— ?", "—"),
    Rewrite(r"(?m) '( |$)", r"'\1"),
    Rewrite(r" ([,.;:!?%)\]}»”’…])", r"\1"),
    Rewrite(r"([(\[{$«“‘¿¡]) ", r"\1"),
    Rewrite(rf" ?({_UNSPACED_CHARACTER}\pM*) ?", r"\1"),
]


@dataclasses.dataclass(frozen=True, eq=False)
class WordTokenizer(Tokenizer):
    """A tokenizer whose `pipeline` puts spaces between tokens, and whose `join_pipeline` removes surplus ones."""

    name: str
    pipeline: Pipeline
    join_pipeline: Pipeline

    def tokenize(self, text: str) -> list[str]:
        return self.pipeline.apply_steps(text).split()

    def detokenize(self, tokens: list[str]) -> str:
        return self.join_pipeline.apply_steps(" ".join(tokens))


WORD_TOKENIZERS = {
    "words": WordTokenizer("words", Pipeline(*CLEANUP_STEPS, BOUNDARY_REWRITE), Pipeline(*_WORD_JOIN_REWRITES)),
    "prose": WordTokenizer("prose", Pipeline(*CLEANUP_STEPS, *_PROSE_REWRITES), Pipeline(*_WORD_JOIN_REWRITES)),
    "ptb": WordTokenizer(
        "ptb",
        Pipeline(*CLEANUP_STEPS, *_PTB_CASED_REWRITES, Operation.LOWERCASE, *_PTB_REWRITES),
        Pipeline(*_WORD_JOIN_REWRITES, Rewrite(r"\\([/*])", r"\1")),
    ),
}


def detect_pretokenized_text(sample: str) -> str | None:
    """Returns `ptb` if `sample` follows PTB's conventions, `words` for other pretokenized text, and otherwise None."""
    words = WORD_TOKENIZERS["words"].tokenize(sample + "\n")
    if "N" in words and WORD_TOKENIZERS["ptb"].tokenize(sample + "\n") == words:
        return "ptb"
    joined_words = " ".join(words)

    def count_punctuation(prefix_pattern: str) -> int:
        return len(re.findall(rf"{prefix_pattern}(?:[,.，。]|'s|n't) ", joined_words))

    detached_count = count_punctuation(" ")
    attached_count = count_punctuation(r"\S")
    # The threshold prevents a false positive from a few detached punctuation marks in, for example, a list of names.
    count_threshold = len(words) / _MAX_TOKENS_PER_INDICATOR
    has_detached_punctuation = detached_count > max(_MIN_DETACHED_RATIO * attached_count, count_threshold)
    has_unk_tokens = words.count(UNK) > count_threshold
    return "words" if has_detached_punctuation or has_unk_tokens else None
