"""A tokenizer and its vocabulary as TensorFlow ops."""

import tensorflow as tf

from tf_ptb.export.saved_model import array_ops, string_ops
from tf_ptb.export.saved_model.array_ops import create_dynamic_array, create_lookup_table
from tf_ptb.export.saved_model.unicode import STRINGS_SPEC
from tf_ptb.text import oov_model
from tf_ptb.text.tokenizers import subwords
from tf_ptb.text.tokenizers.base import INVALID_BYTE, Tokenizer
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.text.tokenizers.word_tokenizers import WordTokenizer
from tf_ptb.text.vocabulary import Vocabulary


class GraphTokenizer:
    """Runs the rules and tables of `tokenizer` and `vocabulary` in a graph, with the same results as in Python."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._token_ids = create_lookup_table({token.encode(): index for token, index in vocabulary.ids.items()})
        self.tables = [self._token_ids]  # A SavedModel must track these.
        if isinstance(tokenizer, SubwordTokenizer):
            self._longest_matches = create_lookup_table(tokenizer.longest_matches)
            self.tables.append(self._longest_matches)
        # Each is traced once, for all signatures.
        self.tokenize = tf.function(self._tokenize, [STRINGS_SPEC], autograph=False)
        self.tokens_to_ids = tf.function(self._tokens_to_ids, [STRINGS_SPEC], autograph=False)

    def ids_to_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the tokens of `ids`, int32 of any shape."""
        return tf.gather([token.encode() for token in self.vocabulary.tokens], ids)

    def decode_ids(self, ids: tf.RaggedTensor) -> tf.Tensor:
        """Returns the texts, string [N], of `ids`, int32 [N, (tokens)]."""
        row_ids = ids.value_rowids()
        if isinstance(self.tokenizer, WordTokenizer):
            texts = tf.strings.unsorted_segment_join(self.ids_to_tokens(ids.values), row_ids, ids.nrows(), " ")
            return string_ops.apply_pipeline(texts, self.tokenizer.join_pipeline)
        assert isinstance(self.tokenizer, SubwordTokenizer)
        data = tf.strings.unsorted_segment_join(tf.gather(self.tokenizer.token_bytes, ids.values), row_ids, ids.nrows())
        return tf.strings.unicode_transcode(data, "UTF-8", "UTF-8", errors="ignore")

    def _tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns the tokens, string [N, (tokens)] in NFD, of `texts`, string [N]."""
        texts = string_ops.apply_pipeline(texts, self.tokenizer.pipeline)
        if not isinstance(self.tokenizer, SubwordTokenizer):
            return tf.strings.split(texts)
        for pattern in (subwords.CHUNK_PATTERN, f".{{{subwords.MAX_CHUNK_CHARACTERS}}}"):
            texts = tf.strings.regex_replace(texts, pattern, rb"\0" + INVALID_BYTE)
        chunks = tf.strings.split(texts, INVALID_BYTE)
        unique_chunks, inverse_indices = tf.unique(chunks.values)
        ids = tf.gather(self._match_subwords(unique_chunks, self.tokenizer.match_lengths), inverse_indices)
        tokens = tf.gather([token.encode() for token in self.tokenizer.decomposed_tokens], ids.values)
        return tf.RaggedTensor.from_row_splits(tokens, tf.gather(ids.row_splits, chunks.row_splits), validate=False)

    def _tokens_to_ids(self, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids, int32 [N], and spelling log-probabilities, [N], of `tokens`, string [N]."""
        ids = self._token_ids.lookup(tokens)
        spelling_log_probs = tf.zeros_like(ids, tf.float32)
        if not self.vocabulary.has_bytes:
            oov_indices = tf.where(ids < 0)
            words = tf.gather_nd(tokens, oov_indices)
            data = tf.io.decode_raw(oov_model.BOUNDARY + tf.strings.reduce_join(words + oov_model.BOUNDARY), tf.uint8)
            word_log_probs = oov_model.compute_spelling_log_probs(
                array_ops, self.vocabulary.bigram_log_probs, tf.cast(data, tf.int32), tf.size(words)
            )
            spelling_log_probs = tf.tensor_scatter_nd_update(spelling_log_probs, oov_indices, word_log_probs)
        return tf.where(ids < 0, self.vocabulary.unk_id, ids), spelling_log_probs

    def _match_subwords(self, chunks: tf.Tensor, match_lengths: list[int]) -> tf.RaggedTensor:
        """Returns the ids, int32 [N, (tokens)], of `chunks`, string [N]. Each iteration matches one token of each."""
        chunk_lengths = tf.strings.length(chunks)
        chunk_starts = tf.cumsum(chunk_lengths, exclusive=True)
        max_length = max(match_lengths)

        def match_next_tokens(
            active: tf.Tensor, offsets: tf.Tensor, positions: tf.TensorArray, ids: tf.TensorArray
        ) -> tuple[tf.Tensor, ...]:
            remainders = tf.strings.substr(tf.gather(chunks, active), offsets, tf.fill(tf.shape(offsets), max_length))
            prefix_lengths = tf.zeros_like(offsets)
            matches = tf.fill(tf.shape(offsets), self.vocabulary.unk_id)
            # A binary search for the longest prefix that some token starts with.
            for bit in reversed(range(max_length.bit_length())):
                prefixes = tf.strings.substr(remainders, tf.zeros_like(offsets), prefix_lengths + 2**bit)
                candidates = self._longest_matches.lookup(prefixes)
                prefix_lengths = tf.where(candidates < 0, prefix_lengths, prefix_lengths + 2**bit)
                matches = tf.where(candidates < 0, matches, candidates)
            positions = positions.write(positions.size(), tf.gather(chunk_starts, active) + offsets)
            ids = ids.write(ids.size(), matches)
            offsets += tf.gather(match_lengths, matches)
            unfinished = tf.where(offsets < tf.gather(chunk_lengths, active))
            return tf.gather_nd(active, unfinished), tf.gather_nd(offsets, unfinished), positions, ids

        active = tf.cast(tf.where(chunk_lengths > 0)[:, 0], tf.int32)
        variables = active, tf.zeros_like(active), create_dynamic_array(tf.int32), create_dynamic_array(tf.int32)
        *_, positions, ids = tf.while_loop(lambda active, *_: tf.size(active) > 0, match_next_tokens, variables)
        # Restore the text order: each token's id, plus 1, goes to the position of its first byte.
        ids_by_byte = tf.scatter_nd(positions.concat()[:, None], ids.concat() + 1, [tf.reduce_sum(chunk_lengths)])
        preceding_token_counts = tf.pad(tf.cumsum(tf.cast(ids_by_byte > 0, tf.int64)), [[1, 0]])
        row_splits = tf.gather(preceding_token_counts, tf.concat([chunk_starts, [tf.size(ids_by_byte)]], axis=0))
        return tf.RaggedTensor.from_row_splits(ids_by_byte[ids_by_byte > 0] - 1, row_splits, validate=False)
