import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_fields, print_json
from halfbyte._errors import InputError

Count = int | None
Amount = float | None

# What a search varies must start from values that suit whatever is pinned. It tries no higher bound.
_SEARCH_START = {"rl.max_staleness": 16, "rl.sync_every": 1}


def command(
    run_file: options.RunFile = None,
    model: options.Model = None,
    layers: Annotated[
        Count, typer.Option(min=1, max=1024, metavar="N", help="Keep this many layers.")
    ] = None,
    recipe: options.Recipe = None,
    max_staleness: options.MaxStaleness = None,
    sync_every: Annotated[
        Count, option("--sync-every", "N", "Steps between weight syncs. Default: 1.")
    ] = None,
    steps: Annotated[Count, option("--steps", "N", "RL steps in all. Default: 100.")] = None,
    prompts: Annotated[Count, option("--prompts", "N", "Groups in a step. Default: 32.")] = None,
    group: Annotated[Count, option("--group", "N", "Rollouts of each prompt. Default: 8.")] = None,
    prompt_tokens: Annotated[Count, option("--prompt-tokens", "N", "In each prompt. Default: 160.")] = None,
    median_length: Annotated[
        Amount, option("--median-length", "N", "Of the responses' log-normal lengths. Default: 2048.")
    ] = None,
    sigma: Annotated[Amount, option("--sigma", "X", "Their spread. Default: 0.8.")] = None,
    max_tokens: Annotated[Count, option("--max-tokens", "N", "Their cap. Default: 8192.")] = None,
    card: Annotated[
        str | None, option("--card", "C", "Such as h100, h200 (the default), b200, rtx-5090 or dgx-spark.")
    ] = None,
    samplers: Annotated[
        Count, option("--samplers", "N", "GPUs that sample; 0 for one that also trains. Default: 8.")
    ] = None,
    trainers: Annotated[Count, option("--trainers", "N", "GPUs that train. Default: 8.")] = None,
    link: Annotated[Amount, option("--link", "GB/S", "Between GPUs, one way. Default: the card's.")] = None,
    host_memory: Annotated[
        Amount, option("--host-memory", "GIB", "Beside each trainer. Default: 128.")
    ] = None,
    seed: options.Seed = None,
    search: Annotated[
        bool, typer.Option("--search", help="Print the fastest stable setting as a run config.")
    ] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Serve an interactive page on loopback.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The page's; 0 for any.")] = 8004,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Estimate a run's speed and stability. It needs no GPU and no weights."""
    from halfbyte import _core
    from halfbyte._config.layers import read_layers
    from halfbyte._simulate.server import Server
    from halfbyte._simulate.study import Study

    if serve and (search or json):
        raise InputError("--serve shows a page, and prints no result; leave out --search and --json")
    flags = {"model": model, "recipe": recipe, "max_staleness": max_staleness, "rl.sync_every": sync_every}
    flags |= {"steps": steps, "prompts": prompts, "group": group, "max_tokens": max_tokens, "seed": seed}
    machine = {
        "card": card and _core.card_name(card),
        "samplers": samplers,
        "trainers": trainers,
        "link": link,
        "host_memory": host_memory,
    }
    load = {"prompt_tokens": prompt_tokens, "median_length": median_length, "sigma": sigma}
    given = read_layers(run_file, flags, set or ())
    pinned = given[1] | given[2]  # By flags, but not by the file.
    if search:
        given.append({key: value for key, value in _SEARCH_START.items() if key not in pinned})
    study = Study.build(given, machine | load, layers)
    if search:
        study = study.search(
            recipe=not any(key.startswith("recipe.") for key in pinned),
            max_staleness="rl.max_staleness" not in pinned,
            sync_every="rl.sync_every" not in pinned,
        )
    report = study.report(study.scenario().simulate())

    if serve:
        with Server(study, port) as server, suppress(KeyboardInterrupt):
            print(server.url, flush=True)
            server.serve_forever()
    elif json:
        print_json(report | {"config": study.run_config()})
    elif search:
        print(
            *(f"# {name}: {text}" for name, text in _summary(report).items()),
            study.run_config(),
            sep="\n",
            end="",
        )
    else:
        print_fields(_summary(report))


def _summary(report: Mapping[str, Any]) -> dict[str, str]:
    gpus = f"{report['samplers']:,} sampling and {report['trainers']:,} training"
    measured = "measured rates, with the link's projected" if report["samplers"] else "measured rates"
    basis = "projected from the datasheet" if report["projected"] else measured
    speedup = f"{report['speedup']:.2f}x synchronous BF16"
    caveat = {"Caveat": "this assumes trainers that share out their gradients, which Halfbyte's do not"}
    return {
        "Model": f"{report['model']}, {report['layers']} layers, under {report['recipe']}",
        "GPUs": f"{report['card'].upper()}, {gpus if report['samplers'] else 'one taking turns'}; {basis}",
        "Steps": f"{report['steps']:,} of {report['step_seconds']:,.2f} s, "
        f"at {report['tokens_per_second']:,.0f} tokens/s",
        "Speed-up": "unknown, as BF16 does not fit these GPUs" if math.isnan(report["speedup"]) else speedup,
        "Utilization": f"{report['utilization']:.0%} (sampling {report['sampler_utilization']:.0%}, "
        f"training {report['trainer_utilization']:.0%})",
        "Staleness": f"{report['staleness_mean']:.2f} on average, {report['staleness_max']} at most",
        "Drift": f"{report['drift']:.2f} of the threshold; gradient spikes: {report['gradient_spikes']:,}",
        "Verdict": f"{'stable' if report['stable'] else 'reward collapses'} (illustrative, as is the drift)",
        **(caveat if report["shards_gradients"] else {}),
    }
