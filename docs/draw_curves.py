"""Plots validation perplexity against training FLOPs. Each RUN replaces its preset's rows in curves.tsv."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from tf_ptb import Config
from tf_ptb.model.shapes import count_macs_per_token
from tf_ptb.text.corpus import load_corpus

PUBLISHED_VALID_PERPLEXITY = {"small": 121.39, "medium": 86.16, "large": 82.62}
DATA_PATH = Path(__file__).with_name("curves.tsv")
IMAGE_PATH = Path(__file__).with_name("curves.png")
# A MAC is 2 FLOPs, and the backward pass costs twice the forward pass.
TRAINING_FLOPS_PER_MAC = 6

type Curves = dict[str, list[float]]  # Validation perplexity after each epoch, by preset.


def read_curves() -> Curves:
    curves: Curves = {}
    for line in DATA_PATH.read_text().splitlines()[1:]:
        preset, _, perplexity = line.split("\t")
        curves.setdefault(preset, []).append(float(perplexity))
    return curves


def write_curves(curves: Curves) -> None:
    rows = (
        f"{preset}\t{epoch}\t{perplexity:.1f}\n"
        for preset, curve in curves.items()
        for epoch, perplexity in enumerate(curve, 1)
    )
    DATA_PATH.write_text("preset\tepoch\tvalid_perplexity\n" + "".join(rows))


def read_run_curve(run_directory: Path) -> Curves:
    settings = json.loads((run_directory / "config.json").read_text())["settings"]
    if settings.get("minutes") or settings["data_path"]:
        raise SystemExit(f"{run_directory} was trained with --minutes or --data_path; expected a preset run on PTB.")
    epoch_metrics = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return {settings["model"]: [metrics["valid_perplexity"] for metrics in epoch_metrics]}


def plot_curves(curves: Curves) -> None:
    """Writes the chart to IMAGE_PATH. The x axis is FLOPs, which unlike time do not depend on the machine."""
    token_counts = load_corpus(Config()).counts["train"]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for preset, curve in curves.items():
        macs_per_epoch = count_macs_per_token(Config(model=preset), token_counts) * token_counts.sum()
        teraflops_per_epoch = TRAINING_FLOPS_PER_MAC * macs_per_epoch / 1e12
        teraflops = [teraflops_per_epoch * epoch for epoch in range(1, len(curve) + 1)]
        axes.plot(teraflops, curve, marker=".", label=f"{preset}: {min(curve):.1f}")
    for preset, perplexity in PUBLISHED_VALID_PERPLEXITY.items():
        axes.axhline(perplexity, color="gray", linestyle=":", linewidth=1)
        alignment = {"transform": axes.get_yaxis_transform(), "va": "top" if preset == "large" else "bottom"}
        axes.text(0.005, perplexity, f"published {preset}", color="gray", fontsize=8, **alignment)
    axes.set(xscale="log", yscale="log", xlim=(2, None), ylabel="validation perplexity")
    axes.set(xlabel="training, in trillions of floating-point operations")
    for axis, ticks in ((axes.xaxis, [3, 10, 30, 100, 300, 1000]), (axes.yaxis, [60, 80, 100, 150, 200])):
        axis.set_ticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(IMAGE_PATH, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directories", type=Path, nargs="*", metavar="RUN")
    curves = read_curves()
    for run_directory in parser.parse_args().run_directories:
        curves |= read_run_curve(run_directory)
    write_curves(curves)
    plot_curves(curves)


if __name__ == "__main__":
    main()
