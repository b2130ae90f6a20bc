"""--text_normalization=speech: text as speech recognizers write it, in lower case and without punctuation.

The rewrites use no groups or lookaround, so that RE2 and tokenizer.json both run them.
"""

from tf_ptb.text.io.reading import INVISIBLE
from tf_ptb.text.tokenizers.base import NORMALIZATION, UNK
from tf_ptb.text.tokenizers.pipeline import Operation, Pipeline, Rewrite

_UNK_PLACEHOLDER = "\x02"
# Leaves single spaces, and apostrophes only within words. No pattern matches a lone space, since each match is slow.
SPEECH_SPACING = Pipeline(
    Rewrite(r"[ ']+ [ ']*| [ ']+", " "),
    Rewrite("''+", "'"),
    Rewrite(r"[ ']+\n[ ']*|\n[ ']+", "\n"),
)
_SPEECH = Pipeline(
    Rewrite(r"\r\n?", "\n"),
    Rewrite(f"[{INVISIBLE}{_UNK_PLACEHOLDER}\ufe0f]", ""),
    Rewrite("[‘’ʼ`´]", "'"),
    Operation.LOWERCASE,
    Operation.NFC,
    Rewrite(UNK, _UNK_PLACEHOLDER),
    Rewrite(rf"[^\p{{L}}\p{{M}}\p{{N}}' \n{_UNK_PLACEHOLDER}]+", " "),
    Rewrite(_UNK_PLACEHOLDER, UNK),
    *SPEECH_SPACING.steps,
)
SPEECH_LINE_START = Pipeline(Rewrite(r"\A[ ']+", ""))

# For any part of a line. A leading space or apostrophe stays, since the part may continue a word or a sentence.
FRAGMENT_PIPELINES = {"none": Pipeline(), "speech": _SPEECH}
# All normalization of a text that starts a line.
LINE_PIPELINES = {
    "none": NORMALIZATION,
    "speech": Pipeline(*NORMALIZATION.steps, *_SPEECH.steps, *SPEECH_LINE_START.steps),
}
