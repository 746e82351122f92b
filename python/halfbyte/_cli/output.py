"""Prints a command's result, which is all that goes to standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from halfbyte._console import printable


def print_json(result: Mapping[str, Any]) -> None:
    from halfbyte._records import to_json

    print(to_json(result, indent=2))


def print_fields(fields: Mapping[str, str]) -> None:
    print_table(fields.items(), "<<")


def print_table(lines: Iterable[Sequence[str]], aligns: str = "<", indent: str = "") -> None:
    """`aligns` has a "<" or ">" for each leading column. The others are aligned right."""
    lines = [[printable(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{align}{width}" for align, width in zip(aligns.ljust(len(widths), ">"), widths, strict=True)]
    for line in lines:
        print(indent + "  ".join(map(format, line, forms)).rstrip())


def recipe_in(result: Mapping[str, Any]) -> str:
    return f"calibrated {result['recipe']}" if result["calibration_tokens"] else str(result["recipe"])


def run_and_print(
    method: str, *, config: str | None, set: list[str] | None, resume: bool, json: bool, **flags: Any
) -> None:
    """What `train`, `sft` and `distill` do with their flags."""
    from halfbyte._console import diverted_output
    from halfbyte._training.train import launch

    with diverted_output():
        summary = launch(method, config, flags, set or (), resume)
    if json:
        print_json(summary)
    else:
        print_summary(summary)


def print_summary(summary: Mapping[str, Any], held_out: str = "") -> None:
    measure = "reward" if "reward_first" in summary else "loss"
    fields = {"Steps": f"{summary['steps']:,} in {summary['seconds']:,.0f} s, under {recipe_in(summary)}"}
    for label, before, after in (
        (f"Training {measure}", summary[f"{measure}_first"], summary[f"{measure}_last"]),
        (held_out or f"Held-out {measure}", summary["eval_before"], summary["eval_after"]),
    ):
        if before is not None and after is not None:
            fields[label] = f"{before:.3f} before, {after:.3f} after"
        elif after is not None:
            fields[label] = f"{after:.3f} after"
    parts = {
        name: value for name, value in summary.items() if name.startswith("reward/") and value is not None
    }
    if len(parts) > 1:
        fields |= {name: f"{value:.3f} after" for name, value in parts.items()}
    if summary.get("rewards_failed"):
        share = summary["rewards_failed_fraction"]
        fields["Failed rewards"] = (
            f"{summary['rewards_failed']:,} ({share:.1%}), left out of the training reward"
        )
    if summary["logprob_diff_max"] is not None:
        gap, checked = summary["logprob_diff_max"], summary["tokens_checked"]
        fields["Log-prob gap"] = f"{gap:.3g} at most, between sampler and trainer, over {checked:,} tokens"
    if summary.get("rows_too_long"):
        fields["Too long"] = f"{summary['rows_too_long']:,} of the rows, which were left out"
    if "best" in summary:
        fields["Best"] = f"{summary['best']}, at {summary['eval_best']:.3f}"
    fields["Model" if summary["model"] else "Run"] = summary["model"] or summary["out"]
    print_fields(fields)
