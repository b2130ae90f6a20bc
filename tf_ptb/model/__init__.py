"""The Keras model and its layers."""

from tf_ptb.model.language_model import LanguageModel
from tf_ptb.model.recurrent_stack import RecurrentStack

__all__ = ["LanguageModel", "RecurrentStack"]
