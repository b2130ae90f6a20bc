"""tokenizer.json: a subword tokenizer in the format of Hugging Face's `tokenizers` library."""

from typing import Any

from tf_ptb.text.normalization import FRAGMENT_PIPELINES
from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.tokenizers.base import CJK
from tf_ptb.text.tokenizers.pipeline import Operation, Rewrite
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer

# No byte maps to these brackets, so the literal text <unk> is not read as the token.
_UNK_TOKEN = "⟨unk⟩"
_MAX_BYTES_PER_CHARACTER = 4
# Matches the empty string between the chunks of subwords.CHUNK_PATTERN.
_CHUNK_BOUNDARY = rf"(?<=[\n{CJK}])|(?=[\n{CJK}])|(?<=[^ ])(?= )"
_MARKER = "\r"  # Normalized text has none.


def build_tokenizer_json(tokenizer: SubwordTokenizer, text_normalization: str) -> dict[str, Any]:
    """Expresses greedy longest match as WordPiece without a continuation prefix, over byte-level tokens."""
    alphabet = _build_byte_level_alphabet()
    vocab = {"".join(alphabet[byte] for byte in data): index for data, index in tokenizer.ids_by_bytes.items()}
    normalizers = [
        {"type": "Replace", "pattern": {"Regex": step.pattern}, "content": step.replacement}
        if isinstance(step, Rewrite)
        else {"type": "Lowercase" if step is Operation.LOWERCASE else step.value}
        for step in [*FRAGMENT_PIPELINES[text_normalization].steps, *tokenizer.pipeline.steps]
    ]
    # The library allows WordPiece only after ByteLevel as a normalizer, so chunks are marked before it runs.
    normalizers += [
        {"type": "Replace", "pattern": {"Regex": _CHUNK_BOUNDARY}, "content": _MARKER},
        {"type": "ByteLevel"},
    ]
    continuation_bytes = "".join(alphabet[byte] for byte in range(0x80, 0xC0))
    long_chunk = f"(?:[^{continuation_bytes}][{continuation_bytes}]*){{{subwords.MAX_CHUNK_CHARACTERS}}}"
    splits = [
        {"type": "Split", "pattern": {"String": alphabet[ord(_MARKER)]}, "behavior": "Removed", "invert": False},
        {"type": "Split", "pattern": {"Regex": long_chunk}, "behavior": "Isolated", "invert": False},
    ]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "post_processor": None,
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        "model": {
            "type": "WordPiece",
            "unk_token": _UNK_TOKEN,
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _MAX_BYTES_PER_CHARACTER * subwords.MAX_CHUNK_CHARACTERS,
            "vocab": vocab | {_UNK_TOKEN: tokenizer.unk_id},
        },
    }


def _build_byte_level_alphabet() -> dict[int, str]:
    """Returns GPT-2's character for each byte: itself if that is visible in Latin-1, else the next from U+0100."""
    is_visible = [chr(byte).isprintable() and chr(byte) != " " for byte in range(256)]
    invisible_bytes = [byte for byte in range(256) if not is_visible[byte]]
    return {byte: chr(byte if is_visible[byte] else 256 + invisible_bytes.index(byte)) for byte in range(256)}
