"""python -m tf_ptb.train"""

import functools
from typing import Any

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command, describe_spec_default
from tf_ptb.config import field_specs
from tf_ptb.config.field_specs import UNSET, FieldSpec

FLAGS = field_specs.get_field_specs(tf_ptb.Config)
_HEADINGS = {
    "model": "Common flags",
    "encoding": "Text and vocabulary",
    "cell": "Architecture",
    "keep_prob": "Regularization",
    "unigram_bias": "Initialization and batches",
    "optimizer": "Optimizer",
    "schedule": "Schedule",
    "max_grad_norm": "Gradient clipping",
    "max_steps": "Execution",
}


def main(**flags: Any) -> None:
    """Trains, evaluates and exports a language model.

    Flags override the preset, in any order. The defaults below are those of --model=small, and of --minutes.
    """
    results = tf_ptb.fit(tf_ptb.Config(**flags))
    print(f"valid perplexity {results.valid_perplexity:.2f}")
    print(f"test perplexity {results.test_perplexity:.2f}")
    print(f"valid bits per byte {results.valid_bits_per_byte:.4f}")
    print(f"test bits per byte {results.test_bits_per_byte:.4f}")
    print(f"saved in {results.save_path}")


def _describe_default(name: str, spec: FieldSpec) -> str:
    default, timed_default = (str(getattr(config, name)).lower() for config in _get_default_configs())
    if spec.is_planned:
        return f"Default: {default}; with --minutes, planned for the corpus and budget."
    if default != timed_default and spec.default is not None:
        return f"Default: {default}; with --minutes, {timed_default}."
    return f"Default: {default}." if spec.default is UNSET else describe_spec_default(name, spec)


@functools.cache
def _get_default_configs() -> tuple[tf_ptb.Config, tf_ptb.Config]:
    return tf_ptb.Config(), tf_ptb.Config(minutes=1)


COMMAND = Command(
    "train",
    "",
    main,
    FLAGS,
    "--data_path=book.txt --minutes=5 --save_path=runs/book",
    "{program} --data_path={text}",
    _HEADINGS,
    _describe_default,
)

if __name__ == "__main__":
    runner.run_command(COMMAND)
