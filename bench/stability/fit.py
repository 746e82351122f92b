"""Fits the simulator's mismatch terms, src/tools/simulator/measured.h's `kLosses`, to the study's runs.

python bench/stability/fit.py docs/stability-gsm8k.csv
"""

import argparse
from pathlib import Path
from statistics import linear_regression

from pretrained import Rows, paired, read_csv

# Synchronous, with every weight trained through a dequantized backward.
ROUNDED_ARMS = ("auto", "calibrated-8-bit", "nvfp4", "no-four-over-six", "no-bf16-layers")


def loss_per(rows: Rows, cause: str, arms: tuple[str, ...], other: str) -> float:
    """The least-squares slope, through 0, of the mean training reward lost against `other`."""
    pairs = [pair for arm in arms for pair in paired(rows, arm, other)]
    losses = [theirs["training"] - own["training"] for own, theirs in pairs]
    return linear_regression([own[cause] for own, _ in pairs], losses, proportional=True).slope


def fit(rows: Rows) -> dict[str, float]:
    return {
        "per_kl": loss_per(rows, "kl", ROUNDED_ARMS, "bf16"),
        "per_kl_backward": loss_per(rows, "kl", ("no-dequantized",), "nvfp4"),
        "per_staleness": loss_per(rows, "staleness", ("auto-stale",), "auto"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=Path)
    for name, value in fit(read_csv(parser.parse_args().csv)).items():
        print(f".{name} = {value:.3g}")


if __name__ == "__main__":
    main()
