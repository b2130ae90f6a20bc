"""Everything that inference needs from a trained model."""

from typing import Any

import numpy as np

from tf_ptb.inference.context import ContextJoiner
from tf_ptb.inference.mismatch import MismatchDetector
from tf_ptb.inference.session import Session
from tf_ptb.text.tokenizers.factory import create_tokenizer
from tf_ptb.text.vocabulary import Vocabulary


class ModelBundle:
    """A model's graph, vocabulary and tokenizer."""

    def __init__(
        self, session: Session, vocabulary: Vocabulary, tokenizer_name: str, has_independent_lines: bool
    ) -> None:
        self.session = session
        self.vocabulary = vocabulary
        self.tokenizer = create_tokenizer(tokenizer_name, vocabulary)
        self.joiner = ContextJoiner(tokenizer_name, vocabulary)
        self.mismatch_detector = MismatchDetector(tokenizer_name, vocabulary)
        self.has_independent_lines = has_independent_lines
        self.zero_state = np.zeros((1, session.state_size), np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelBundle, (self.session, self.vocabulary, self.tokenizer.name, self.has_independent_lines)
