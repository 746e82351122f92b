from collections.abc import Mapping
from typing import Annotated, Any, Literal

import typer

from halfbyte._cli import options
from halfbyte._cli.output import print_fields, print_json, print_table

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Measure speed, on random weights in a real model's shape (by default Qwen3-30B-A3B's).",
)


def _count(help: str, least: int = 1, most: int = 1 << 20) -> Any:
    return typer.Option(min=least, max=most, metavar="N", help=help)


Layers = Annotated[int | None, _count("Run this many layers.", most=1024)]
Routes = Annotated[
    Literal["plain", "uniform", "skewed"],
    typer.Option(help="How the weights spread tokens over the experts."),
]
Peers = Annotated[bool, typer.Option(help="Also time the installed peers, on a GPU.")]


@app.command()
def experts(
    tokens: Annotated[list[int] | None, _count("Tokens in the batch; may be repeated.")] = None,
    peers: Peers = True,
    model: options.Model = None,
    layers: Layers = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """One MoE layer, and its two expert products alone."""
    from halfbyte._bench import BenchModel, experts

    chosen = BenchModel(model, layers, recipe, device, set or ())
    _show(experts.run(chosen, tokens or (), with_peers=peers), json)


@app.command()
def rollout(
    batch: Annotated[int | None, _count("Sequences at once. Default: several cases.", most=1 << 14)] = None,
    context: Annotated[int | None, _count("Tokens in each. Default: 1024.")] = None,
    steps: Annotated[int, _count("Decode steps to time.")] = 32,
    compare: Annotated[bool, typer.Option(help="Repeat the first case under other recipes.")] = False,
    model: options.Model = None,
    layers: Layers = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    routes: Routes = "plain",
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Decoding beside the memory limit, and publishing."""
    from halfbyte._bench import BenchModel, rollout

    cases = [(batch or 64, context or 1024)] if batch or context else []
    chosen = BenchModel(model, layers, recipe, device, set or (), lora, routes)
    _show(rollout.run(chosen, cases, steps, compare=compare), json)


@app.command()
def train(
    sequences: Annotated[int, _count("Sequences in the step.", most=1024)] = 1,
    length: Annotated[int | None, _count("Tokens in each. Default: 8192 on a GPU.")] = None,
    peers: Peers = True,
    model: options.Model = None,
    layers: Layers = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    routes: Routes = "plain",
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """The trainer's forward and backward passes."""
    from halfbyte._bench import BenchModel, train

    chosen = BenchModel(model, layers, recipe, device, set or (), lora, routes)
    _show(train.run(chosen, sequences, length, with_peers=peers), json)


@app.command()
def loop(
    max_staleness: Annotated[
        list[int] | None, _count("A bound; may be repeated. Default: 0 and 8.", 0)
    ] = None,
    steps: Annotated[int, _count("RL steps to time.")] = 6,
    warm_up: Annotated[int, _count("Asynchronous steps to take before those.", 0)] = 6,
    prompts: Annotated[int, _count("Groups in a step.")] = 32,
    group: Annotated[int, _count("Rollouts in a group.")] = 8,
    prompt_tokens: Annotated[int, _count("Tokens in each prompt.")] = 160,
    median_length: Annotated[int, _count("Of the responses' log-normal lengths.")] = 512,
    sigma: Annotated[float, typer.Option(min=0, max=10, metavar="X", help="Their spread.")] = 1.0,
    max_tokens: Annotated[int, _count("Their cap.")] = 4096,
    model: options.Model = None,
    layers: Layers = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    routes: Routes = "plain",
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Whole RL steps, synchronous and asynchronous, with synthetic lengths and rewards."""
    from halfbyte._bench import BenchModel, loop

    load = loop.Load(prompts, group, prompt_tokens, median_length, sigma, max_tokens)
    chosen = BenchModel(model, layers, recipe, device, set or (), lora, routes)
    _show(loop.run(chosen, load, max_staleness or (0, 8), steps, warm_up), json)


def _show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    print_fields({key: _format(key, value) for key, value in result.items() if key != "rows"})
    print()
    rows = result["rows"]  # A line for each figure, and a column for each case.
    print_table([key, *(_format(key, row[key]) for row in rows)] for key in rows[0])


def _format(key: str, value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    if key.endswith("seconds"):
        return f"{value:.3g} s" if value >= 0.1 else f"{value * 1e6:,.1f} us"
    if "bytes" in key:
        return f"{value / 1e9:,.3f} GB"
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"
