"""Creates the tokenizer of a run."""

from tf_ptb import stored_formats
from tf_ptb.errors import UsageError
from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.tokenizers.base import Tokenizer
from tf_ptb.text.tokenizers.word_tokenizers import WORD_TOKENIZERS
from tf_ptb.text.vocabulary import Vocabulary


def create_tokenizer(tokenizer_name: str, vocabulary: Vocabulary | None) -> Tokenizer:
    """Returns the tokenizer for `tokenizer_name`. A subword tokenizer is defined by its `vocabulary`."""
    if tokenizer_name in WORD_TOKENIZERS:
        return WORD_TOKENIZERS[tokenizer_name]
    if vocabulary and vocabulary.has_bytes and tokenizer_name in subwords.SPACE_SYMBOLS:
        return subwords.SubwordTokenizer(tokenizer_name, vocabulary.tokens)
    if tokenizer_name == "chars":
        return stored_formats.LEGACY_CHARS_TOKENIZER
    raise UsageError(
        f"vocab.txt is incompatible with --tokenizer={tokenizer_name}, which requires byte tokens. "
        "Restore vocab.txt and config.json from a backup."
    )
