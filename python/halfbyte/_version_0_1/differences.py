"""Sets what version 0.1 read beside what is read now."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from halfbyte._config import Config
from halfbyte._data import DataSettings, Row, TokenizedDataset
from halfbyte._data.notes import counted, listed
from halfbyte._data.tokenized import structured
from halfbyte._model import ModelFiles
from halfbyte._records import StepLog, to_json
from halfbyte._text import Tokenizer
from halfbyte._training.inputs import Inputs
from halfbyte._version_0_1.data import read_rows
from halfbyte._version_0_1.tokenizer import FormerTokenizer

_log = logging.getLogger("halfbyte")

_ARGUMENTS_AT_ONCE = 1024

Reading = list[tuple[Row, list[int]]]
"""Each row, with its prompt's tokens."""


def differences(config: Config, inputs: Inputs, samples: StepLog) -> list[str]:
    files = inputs.files
    former = FormerTokenizer(files.folder) if files.tokenizer else None
    said = list(_of_tokenizers(former, files.tokenizer)) if former and files.tokenizer else []
    for name, settings, limit, data in (
        ("training", config.data, 0, inputs.data),
        ("held-out", config.eval_data(), config.eval.limit, inputs.held_out),
    ):
        if data is None:
            continue
        if isinstance(settings.source, Iterator):  # It has no second turn.
            settings = replace(settings, source=[row.columns for row in data.rows])
        try:
            then = read(settings, limit, former)
        except (ValueError, OverflowError) as error:
            said.append(f"the {name} data has changed, since version 0.1 would have refused it: {error}")
            continue
        said += _of_logged(samples, then) if data is inputs.data else ()
        ways = _of_readings(then, data, former, files)
        said += (f"the {name} data is read otherwise than by version 0.1: {way}" for way in ways)
    return said


def read(settings: DataSettings, limit: int, tokenizer: FormerTokenizer | None) -> Reading:
    rows = read_rows(settings)[: limit or None]
    reading = []
    for start in range(0, len(rows), _ARGUMENTS_AT_ONCE):
        batch = rows[start : start + _ARGUMENTS_AT_ONCE]
        each = [_template_args(row, settings) for row in batch]
        is_shared = each.count(each[0]) == len(each)  # The first then served for all, with its order of keys.
        for row, arguments in zip(batch, each, strict=True):
            ids: Any = row.prompt
            if tokenizer:
                arguments = each[0] if is_shared else arguments
                ids = tokenizer.encode(ids, settings.system_prompt, arguments, settings.use_chat_template)
            if not 0 < settings.max_prompt_tokens < len(ids):
                reading.append((row, ids))
    return reading


def _template_args(row: Row, settings: DataSettings) -> dict[str, Any]:
    own = {key: v for key, v in structured(row, "chat_template_kwargs", dict).items() if v is not None}
    tools = structured(row, "tools", list)
    return {**settings.template_args, **own, **({"tools": tools} if tools else {})}


def _of_tokenizers(then: FormerTokenizer, now: Tokenizer) -> Iterator[str]:
    """These also bear on replies and on an environment's turns, which no row shows."""
    if tokens := [
        t.content for i, t in now.added_tokens.items() if repr(t) != repr(then.added_tokens.get(i))
    ]:
        yield f"the tokenizer's other files now add or change {listed(tokens)}, which version 0.1 passed over"
    if now.splits_special_tokens:
        yield 'the tokenizer now heeds "split_special_tokens", which version 0.1 passed over'
    if (ends := sorted(then.eos_token_ids)) != sorted(now.eos_token_ids):
        yield f"the tokens that end a turn were {ends}, and are now {sorted(now.eos_token_ids)}"


def _of_logged(samples: StepLog, then: Reading) -> Iterator[str]:
    """The run logged some rows, and nothing else can show that the files themselves have changed."""
    if next(samples.rows(), None) is None:
        _log.warning(
            "the run has no fingerprints and no logged samples, so an edit of its data would not show"
        )
    for logged in samples.rows():
        if logged.get("index") not in range(len(then)):
            continue  # The engine refuses another number of prompts.
        row, _ = then[logged["index"]]
        now = json.loads(to_json({"prompt": row.prompt, "ground_truth": row.label}))
        for part in ("prompt", "ground_truth"):
            if logged.get(part, now[part]) != now[part]:
                yield f"the data has changed: the {part} of {row.origin} {_change(logged[part], now[part])}"
                return


def _of_readings(
    then: Reading, now: TokenizedDataset, former: FormerTokenizer | None, files: ModelFiles
) -> Iterator[str]:
    before = {row.origin: (row, ids) for row, ids in then}
    origins = [row.origin for row in now.rows]
    if origins != [row.origin for row, _ in then]:
        yield from _of_selections(list(before), origins)
    found: Mapping[str, list[str]] = defaultdict(list)
    for row, ids in zip(now.rows, now.token_ids, strict=True):
        earlier, its_ids = before.get(row.origin, (row, ids))
        parts = {"another prompt": (earlier.prompt, row.prompt), "another label": (earlier.label, row.label)}
        parts = {part: pair for part, pair in parts.items() if repr(pair[0]) != repr(pair[1])}
        if its_ids != ids and "another prompt" not in parts and former and files.tokenizer:
            at = _first_difference(its_ids, ids)
            parts["other tokens"] = (
                [(token, former.text_of(token)) for token in its_ids[at : at + 6]],
                [(token, files.tokenizer.decode([token], skip_special=False)) for token in ids[at : at + 6]],
            )
        if not parts and repr(earlier.columns) != repr(row.columns):
            parts["other values in the columns that rewards get"] = (earlier.columns, row.columns)
        for part, pair in parts.items():
            found[part].append("" if found[part] else f"in {row.origin} it {_change(*pair)}")
    for part, rows in found.items():
        yield f"{counted(len(rows), 'row')} with {part} ({rows[0]})"


def _of_selections(then: Sequence[str], now: Sequence[str]) -> Iterator[str]:
    mend = 'to keep the rows of then, list their files in the source, and set its split to "all"'
    lost, gained = _missing(then, now), _missing(now, then)
    for rows, fate in ((lost, "now left out"), (gained, "that it left out")):
        if rows:
            yield f"{counted(len(rows), 'row')} {fate} (first: {rows[0]}); {mend}"
    if not lost and not gained:
        yield f"its rows come in another order; {mend}"


def _missing(origins: Sequence[str], among: Sequence[str]) -> list[str]:
    known = set(among)
    return [origin for origin in origins if origin not in known]


def _first_difference(one: Iterable[Any], other: Iterable[Any]) -> int:
    return next((at for at, (a, b) in enumerate(zip_longest(one, other)) if a != b), 0)


def _change(then: Any, now: Any) -> str:
    """Long values are shown from a little before where they part."""
    texts = repr(then), repr(now)
    start = max(_first_difference(*texts) - 40, 0)
    was, is_now = (
        "..." * (start > 0) + t[start : start + 160] + "..." * (len(t) > start + 160) for t in texts
    )
    return f"was {was}, and is now {is_now}"
