import os
from pathlib import Path
from typing import Annotated

import typer

from halfbyte._console import printable
from halfbyte._errors import InputError


def command(
    folders: Annotated[
        list[str],
        typer.Argument(
            metavar="DIR...", help="Runs' folders, or folders that hold runs.", show_default=False
        ),
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "report.html",
    step: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", help="Show this step's rollouts uncut; may be repeated.", show_default=False
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page that compares runs."""
    from halfbyte._records import write_atomically
    from halfbyte._report import find_settings, render_page

    path = Path(out).expanduser()
    if path.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {path / 'report.html'}")
    if os.path.lexists(path) and not _is_report(path):
        raise InputError(f"--out {out} is there already, and is not a report; name another file")
    write_atomically(path, render_page(find_settings(folders, step or ())))
    print(printable(str(path)))


def _is_report(path: Path) -> bool:
    """Or an empty file, as `mktemp` makes."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or (head.startswith(b"<!doctype html>") and b"<title>Halfbyte report</title>" in head)
