import signal
from pathlib import Path
from typing import Annotated

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_fields, print_json, recipe_in

_WAYS_OF_SERVING = {
    "merged": "the adapter merged into its base, under the recipe",
    "per-token": "activations scaled per token, without 4/6",
    "static": "activations under the calibrated scales, without 4/6",
    "weight-only": "activations in BF16, as before Blackwell",
    "bf16": "the master weights, unquantized",
}


def command(
    format: Annotated[
        str, option("--format", "F", "hf, modelopt, compressed-tensors, or peft for an adapter.")
    ],
    out: Annotated[Path, option("--out", "DIR", "A new or empty folder.")],
    model: options.Model = None,
    data: Annotated[
        str | None, option("--data", "F", "Prompts, to calibrate input scales and to measure KL on.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Prompts to take; 0 for all.")] = 128,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The longest completion to sample.")] = 256,
    shard_mb: Annotated[
        float, typer.Option(min=0, max=1e9, metavar="X", help="The size of a shard, in megabytes.")
    ] = 5000,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Write a model, a checkpoint or an adapter for transformers, PEFT, vLLM or SGLang."""
    from halfbyte._config import load_config
    from halfbyte._export import export

    flags = {"model": model, "data": data, "recipe": recipe, "device": device, "seed": seed}
    config = load_config(None, flags | {"max_tokens": max_tokens}, set or ())
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the engine.
    result = export(config, format, out.expanduser(), limit=limit, shard_bytes=int(shard_mb * 1e6))
    if json:
        print_json(result)
        return
    name = recipe_in(result)
    shards = "one file" if result["shards"] == 1 else f"{result['shards']} shards"
    fields = {
        "Folder": result["out"],
        "Weights": f"{format}, {result['bytes'] / 1e6:,.1f} MB in {shards}; the recipe is {name}",
    }
    ways = _WAYS_OF_SERVING
    if "base" in result:
        fields["Base"] = result["base"]
        ways = {"bf16": "the adapter on its base in BF16"}
    if result["input_scales"]:
        fields["Input scales"] = result["input_scales"]
    if result["kl"]:
        fields["KL"] = f"from the policy, in nats a token, over {result['tokens']:,} tokens"
    for way, kl in result["kl"].items():
        fields[f"  {way}"] = f"{kl['mean']:.5f} +- {kl['standard_error']:.5f}  {ways[way]}"
    print_fields(fields)
