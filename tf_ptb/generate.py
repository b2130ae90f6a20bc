"""python -m tf_ptb.generate"""

from typing import Any

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command
from tf_ptb.config import Decoding, field_specs

FLAGS = runner.PROMPT_FLAGS | field_specs.get_field_specs(Decoding)


def main(run: str, prompt: str = "", **options: Any) -> None:
    """Prints continuations of the prompt, by sampling or beam search.

    They are separated by a line of three dashes, unless --stop is a newline.
    """
    Decoding(**options)  # Validates the flags before a large model is loaded.
    model = tf_ptb.load(run)
    options["stop"] = options.get("stop", "").replace(r"\n", "\n")
    texts = [continuation.text for continuation in model.continuations(prompt, **options)]
    runner.report_unknown_tokens(model, prompt)
    separator = "\n" if options["stop"] == "\n" else "\n---\n"
    runner.print_text(separator.join(texts))


COMMAND = Command("generate", "RUN", main, FLAGS, 'runs/book --prompt="It was" --top_p=0.9', runner.PROMPT_USAGE)

if __name__ == "__main__":
    runner.run_command(COMMAND)
