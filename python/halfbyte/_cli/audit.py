import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import tomli_w
import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_json, print_table


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    data: options.Data = None,
    text: Annotated[
        bool, typer.Option("--text", help="Score the rows' own text, instead of responses sampled for them.")
    ] = False,
    tokens: Annotated[
        int, typer.Option(min=2, max=2**24, metavar="N", help="Tokens to score; half are held out.")
    ] = 4096,
    max_tokens: Annotated[
        int, typer.Option(min=1, max=2**24, metavar="N", help="The most tokens scored for one row.")
    ] = 128,
    budget: Annotated[
        str | None,
        option("--budget", "SIZE", "Memory for the weights, such as 24GiB. Default: what the recipe takes."),
    ] = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Measure what 4 bits do to a model, and choose the layers to keep in BF16."""
    from halfbyte._audit import audit
    from halfbyte._config import load_config

    flags = {"model": model, "data": data, "recipe": recipe, "device": device, "seed": seed}
    settings = load_config(config, flags | {"max_tokens": max_tokens}, set or ())
    result = audit(settings, tokens=tokens, budget=budget, is_text=text)
    if json:
        print_json(result)
        return
    _print_recipes(result)
    _print_layers(result)
    _print_backward(result)
    _print_choices(result)


def _print_recipes(result: Mapping[str, Any]) -> None:
    _print_table(
        f"Against BF16, on {result['held_out_tokens']:,} held-out tokens (+- is one standard error)",
        ["recipe", *_DIVERGENCE],
        ([name, *_divergence(row)] for name, row in result["recipes"].items()),
    )


def _print_layers(result: Mapping[str, Any]) -> None:
    errors = [f"{kind}_error{end}" for kind in ("weight", "activation") for end in ("", "_four_over_six")]
    _print_table(
        f"Each layer's relative error, and the KL that BF16 there saves, on {result['tokens']:,} tokens",
        ["layer", "weights", "with 4/6", "activations", "with 4/6", "KL saved", "costs"],
        (
            [
                str(layer),
                *(_number(row[name], ".4f") for name in errors),
                _estimate(row, "kl_saved"),
                _size(row["extra_bytes"]),
            ]
            for layer, row in enumerate(result["layers"])
        ),
    )


def _print_backward(result: Mapping[str, Any]) -> None:
    names = ["norm", "cosine_dequantized", "norm_ratio_dequantized", "cosine_bf16", "norm_ratio_bf16"]
    _print_table(
        "The layers' gradient, under each backward mode",
        ["backward", "norm", "cosine to dequantized", "norm over it", "cosine to BF16", "norm over it"],
        ([mode, *(_number(row[name], ".4f") for name in names)] for mode, row in result["backward"].items()),
    )


def _print_choices(result: Mapping[str, Any]) -> None:
    _print_table(
        f"Layers kept within {_size(result['budget_bytes'])} of weights, on the held-out tokens",
        ["kept", *_DIVERGENCE],
        ([f"{name} ({len(row['layers'])})", *_divergence(row)] for name, row in result["choices"].items()),
    )
    print(f"# The sensitive layers save {_estimate(result, 'kl_saved_over_last')} of KL over the last ones.")
    if "kl_added_by_int8_kv" in result:
        print(f"# An INT8 KV cache (recipe.kv_format) adds {_estimate(result, 'kl_added_by_int8_kv')} of KL.")
    print(tomli_w.dumps({"recipe": result["recipe"]}), end="")


_DIVERGENCE = ("weights", "KL", "same top token", "routing flips", "loss")


def _divergence(row: Mapping[str, float]) -> list[str]:
    shares = (_number(row[name], ".1%") for name in ("top_token_agreement", "routing_flips"))
    return [_size(row["weight_bytes"]), _estimate(row, "kl"), *shares, _number(row["loss"], ".4f")]


def _number(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)


def _estimate(row: Mapping[str, float], name: str) -> str:
    error = row[f"{name}_error"]
    return _number(row[name], ".4f") + ("" if math.isnan(error) else f" +- {error:.4f}")


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(title)
    print_table([header, *rows], indent="   ")
    print()
