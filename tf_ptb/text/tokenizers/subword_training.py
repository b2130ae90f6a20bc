"""Learns a `subword` or `chars` vocabulary from a sample of the training text."""

import collections
import io
import re
import unicodedata

import sentencepiece

from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.tokenizers.base import EOS, UNK

_SPECIAL_TOKENS = (EOS, UNK)
# Rarer characters use byte fallback, which trains the model to assign probability to unseen characters.
MIN_CHARACTER_COUNT = 2
# Corpus characters per multi-character subword. With a larger vocabulary, each subword is too rare to be learned.
_CHARACTERS_PER_SUBWORD = 1000
# BPE trains only on repeated words. A list of names has none, and is best modeled at the character level.
_MIN_WORD_COUNT = 4
_MAX_TRAINING_CHUNK_LENGTH = 100
# SentencePiece counts <unk>, <s> and </s> in its `vocab_size`.
_SENTENCEPIECE_RESERVED_COUNT = 3


def learn_tokens(tokenizer_name: str, sample: str, corpus_byte_count: int, max_size: int) -> list[str]:
    """Returns the special tokens, all bytes, the most frequent characters and, for `subword`, the BPE subwords.

    Args:
        tokenizer_name: `subword` or `chars`.
        sample: A sample of the training text.
        corpus_byte_count: The size of the whole training text, which determines the number of BPE subwords.
        max_size: The maximum vocabulary size. The special tokens and the bytes are included even if they exceed it.
    """
    character_counts = collections.Counter(
        {character: count for character, count in collections.Counter(sample).items() if _is_serializable(character)}
    )
    single_byte_subwords = [
        byte.decode() if byte.isascii() and byte.decode() in character_counts else byte
        for byte in subwords.FALLBACK_BYTES
    ]
    max_multibyte_count = max(max_size - len(single_byte_subwords) - len(_SPECIAL_TOKENS), 0)
    multibyte_subwords = [
        character
        for character, count in character_counts.most_common()
        if count >= MIN_CHARACTER_COUNT and not character.isascii()
    ][:max_multibyte_count]
    if tokenizer_name == "subword":
        corpus_character_count = corpus_byte_count * len(sample) // max(len(sample.encode()), 1)
        merge_count = min(
            corpus_character_count // _CHARACTERS_PER_SUBWORD, max_multibyte_count - len(multibyte_subwords)
        )
        multibyte_subwords += _learn_bpe_subwords(sample, merge_count)
    all_subwords = [*single_byte_subwords, *multibyte_subwords]
    return [*_SPECIAL_TOKENS, *(subwords.subword_to_token(subword, tokenizer_name) for subword in all_subwords)]


def _is_serializable(character: str) -> bool:
    """Returns whether `character` can be stored in vocab.txt, which has one token per line and writes a space as ▁."""
    return unicodedata.category(character) not in ("Cc", "Zl", "Zp") and character not in "▁\ufeff"


def _learn_bpe_subwords(sample: str, merge_count: int) -> list[str]:
    """Returns the subwords of the first `merge_count` BPE merges, which never mix letters, digits and punctuation."""
    # SentencePiece reserves ▁ and ▅.
    serializable_text = re.sub(r"[^\S ]|[\x00-\x1f\x7f-\x9f▁▅\ufeff]", "\n", sample)
    chunk_counts = collections.Counter(re.findall(subwords.CHUNK_PATTERN, serializable_text))
    tsv_rows = [
        f"{chunk[:_MAX_TRAINING_CHUNK_LENGTH]}\t{count}"
        for chunk, count in chunk_counts.items()
        if len(chunk) > 1 and count >= _MIN_WORD_COUNT
    ]
    if not tsv_rows or merge_count == 0:
        return []
    alphabet_size = len(set("".join(tsv_rows)))
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tsv_rows),
        input_format="tsv",
        model_writer=model_buffer,
        model_type="bpe",
        vocab_size=merge_count + alphabet_size + _SENTENCEPIECE_RESERVED_COUNT,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())
    learned_subwords = (
        processor.id_to_piece(token_id).replace("▁", " ")
        for token_id in range(len(processor))
        if not (processor.is_control(token_id) or processor.is_unknown(token_id))
    )
    return [subword for subword in learned_subwords if len(subword) > 1][:merge_count]
