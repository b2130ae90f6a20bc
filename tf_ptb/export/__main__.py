"""The export command: python -m tf_ptb.export"""

import tf_ptb
from tf_ptb.cli import runner
from tf_ptb.cli.command import Command
from tf_ptb.config import EXPORT_FORMAT, validate_export_options
from tf_ptb.config.field_specs import FieldSpec

FLAGS = {
    "output": (str, FieldSpec("The output directory. Default: RUN/FORMAT.", None)),
    "format": (str, EXPORT_FORMAT),
    "quantize": (bool, FieldSpec("Quantize the weights to int8 (onnx and litert only).", False)),
}


def main(run: str, output: str | None = None, format: str = EXPORT_FORMAT.default, quantize: bool = False) -> None:
    """Exports the run's best weights and prints the path of the output directory."""
    validate_export_options(format, quantize)  # Before a large model is loaded.
    print(tf_ptb.load(run).export(output, format, quantize))


COMMAND = Command("export", "RUN", main, FLAGS, "runs/book --format=onnx")

if __name__ == "__main__":
    runner.run_command(COMMAND)
