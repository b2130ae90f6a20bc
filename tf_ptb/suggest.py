"""python -m tf_ptb.suggest"""

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command
from tf_ptb.config import SUGGEST_TOP_K

FLAGS = runner.PROMPT_FLAGS | {"top_k": (int, SUGGEST_TOP_K)}


def main(run: str, prompt: str = "", top_k: int = SUGGEST_TOP_K.default) -> None:
    """Prints completions of the prompt's last word or, after a space, next words."""
    SUGGEST_TOP_K.validate_value("top_k", top_k, int)  # Before a large model is loaded.
    for word, probability in tf_ptb.load(run).suggest(prompt, top_k):
        print(f"{word}\t{probability:.6g}")


COMMAND = Command("suggest", "RUN", main, FLAGS, 'runs/book --prompt="It was a da"', runner.PROMPT_USAGE)

if __name__ == "__main__":
    runner.run_command(COMMAND)
