from collections.abc import Mapping
from typing import Annotated, Any

import typer

from halfbyte._cli import options
from halfbyte._cli.output import print_fields, print_json
from halfbyte._console import printable


def command(
    pin: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="GIB", help="How much host memory to try to pin.")
    ] = 4,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Check this machine, and print what a bug report needs. Exits with 1 if it finds a problem."""
    from halfbyte._config.config import native_settings
    from halfbyte._config.layers import merge, read_layers
    from halfbyte._doctor import diagnose

    report = diagnose(native_settings(merge(read_layers(None, {"device": device}, set or ()))), pin)
    print_json(report) if json else _print(report)
    if report["problems"]:
        raise typer.Exit(1)


def _print(report: Mapping[str, Any]) -> None:
    def gib(key: str) -> str:
        return f"{report[key] / 2**30:,.1f} GiB"

    fields = {
        "Halfbyte": f"{report['halfbyte_version']}, on Python {report['python']}",
        "System": report["system"],
        "Build": f"{report['compiler']}; {report['cuda_build'] or 'no CUDA back end'}",
        "CPU": f"{report['cpu']}; kernels: {', '.join(report['cpu_kernels'])}",
        "Card": report["card"] or "none",
        "Driver": report["driver"] or "none (a container needs --gpus all)",
    }
    if "device" in report:
        kernels = f", with the {report['gpu_kernels']} kernels" if report["gpu_kernels"] else ""
        fields |= {"Runs on": report["device"] + kernels, "Free memory": gib("free_bytes")}
        if "pinned_bytes" in report:
            fields["Host memory"] = (
                f"{gib('host_free_bytes')} free; pinned {gib('pinned_bytes')} of the "
                f"{gib('pin_tried_bytes')} tried (--pin)"
            )
        fields["Self-check"] = report["self_check"]
    print_fields(fields)
    print()
    for line in [f"Problem: {problem}" for problem in report["problems"]] or ["No problem was found."]:
        print(printable(line))
