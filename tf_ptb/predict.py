"""python -m tf_ptb.predict"""

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command
from tf_ptb.config import PREDICT_TOP_K

FLAGS = runner.PROMPT_FLAGS | {"top_k": (int, PREDICT_TOP_K)}


def main(run: str, prompt: str = "", top_k: int = PREDICT_TOP_K.default) -> None:
    """Prints the most probable next tokens, each with a tab and its probability."""
    PREDICT_TOP_K.validate_value("top_k", top_k, int)  # Before a large model is loaded.
    model = tf_ptb.load(run)
    predictions = model.predict(prompt, top_k)
    runner.report_unknown_tokens(model, prompt)
    for token, probability in predictions:
        print(f"{token}\t{probability:.6g}")


COMMAND = Command("predict", "RUN", main, FLAGS, 'runs/book --prompt="It was"', runner.PROMPT_USAGE)

if __name__ == "__main__":
    runner.run_command(COMMAND)
