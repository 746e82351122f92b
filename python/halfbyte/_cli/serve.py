from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._errors import InputError


def command(
    model: options.Model = None,
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 for any free one.")] = 8000,
    name: Annotated[
        str | None, option("--name", "NAME", "What clients call the model. Default: M as given.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", envvar="HALFBYTE_API_KEY", help="Clients must send it as a bearer token."
        ),
    ] = None,
    weights_root: Annotated[
        Path | None, option("--weights-root", "DIR", "Lets POST /v1/weights load the folders within DIR.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, max=2**20, metavar="N", help="The most samples running or waiting.")
    ] = 1024,
    max_body_mb: Annotated[
        float, typer.Option(min=0.001, max=1e3, metavar="X", help="The largest request, in megabytes.")
    ] = 4,
    recipe: options.Recipe = None,
    device: options.Device = None,
    set: options.Set = None,
) -> None:
    """Serve a model over OpenAI's API, quantizing it as it loads."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise InputError(
            "serving needs FastAPI, prometheus-client and uvicorn; run pip install 'halfbyte[serve]'"
        )
    from halfbyte._config import load_config
    from halfbyte._serve import ServeOptions, serve

    config = load_config(None, {"model": model, "recipe": recipe, "device": device}, set or ())
    chosen = ServeOptions(name or config.model_name, api_key, weights_root, max_queue, int(max_body_mb * 1e6))
    serve(config, host, port, chosen)
