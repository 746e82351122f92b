"""Renders a model's chat template in a sandbox, in the dialect of Jinja that transformers defines."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from halfbyte._errors import InputError
from halfbyte._text.harmony import CALL_END, for_template
from halfbyte._text.prompts import REASONING_KEYS, ROLES

# Stands for text whose place in the rendered chat we need to find.
_MARK = "\ue000mark\ue001"
# By this a template finds the reasoning in a message's text itself.
_SEEKS_REASONING = re.compile(r"""</think>["']\s+(not\s+)?in\b""")


class ChatTemplate:
    """A model's templates by name. "tool_use" serves when tools are given, and "default" otherwise."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], origin: str) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._origin = origin

    def prompt(self, chat: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        """The text that the model continues: a new assistant turn, or the one that `chat` ends with."""
        last = chat[-1]
        if last["role"] != "assistant":
            return self._render(chat, arguments, add_generation_prompt=True)
        if not isinstance(last.get("content"), str):
            raise InputError("the chat ends with an assistant message that has no text to continue; drop it")
        marked = [*chat[:-1], {**last, "content": last["content"] + _MARK}]
        return self._around_mark(self._render(marked, arguments, add_generation_prompt=False))[0]

    def after_reply(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        """What follows the text of an assistant turn: its closing, `messages` and the next turn's opening.

        Cutting at a mark, rather than subtracting one rendering from another, also works for templates
        that rewrite earlier turns, as Qwen3's does when it drops their reasoning.
        """
        reply: dict[str, Any] = {"role": "assistant", "content": _MARK}
        # In Harmony a tool's message needs a call before it, which gives it its name.
        is_call = self._is_harmony and bool(messages) and messages[0]["role"] == "tool"
        if is_call:
            reply["tool_calls"] = [
                {"function": {"name": messages[0].get("name", "unknown"), "arguments": {}}}
            ]
        chat = [{"role": "user", "content": "?"}, reply, *messages]
        after = self._around_mark(self._render(chat, arguments, add_generation_prompt=True))[1]
        return "".join(after.partition(CALL_END)[1:]) if is_call else after

    def last_reply(self, chat: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> tuple[str, str]:
        """The text that the model would be given for the turn that ends `chat`, and all that follows it."""
        chat = [self._with_reasoning_apart(message) for message in chat]
        *history, last = chat
        prompt = self._render(history, arguments, add_generation_prompt=True)
        whole = self._render(chat, arguments, add_generation_prompt=False)

        def around_mark() -> tuple[str, str]:
            marked = [*history, {"role": "assistant", "content": _MARK}]
            return self._around_mark(self._render(marked, arguments, add_generation_prompt=False))

        context, reply = prompt, whole[len(prompt) :]
        if not whole.startswith(prompt):
            opening = _common_start(before := around_mark()[0], whole)
            if opening != before:  # They may part in the middle of a tag.
                opening = opening[: max(opening.rfind(">"), opening.rfind("\n")) + 1]
            reply = whole[len(opening) :]
            past = _common_start(prompt, self._render(history, arguments, add_generation_prompt=False))
            if whole.startswith(
                past
            ):  # The prompt opens the turn for reasoning and it has none, or the reverse.
                context = opening
            elif not prompt[-1:].isspace():  # The template has rewritten what came before.
                reply = opening[len(opening.rstrip()) :] + reply
        if calls := last.get("tool_calls"):  # gpt-oss's template shows only the first.
            names = [call.get("function", call).get("name") for call in calls if isinstance(call, Mapping)]
            if any(reply.count(str(name)) < names.count(name) for name in names):
                raise InputError(
                    f"the chat template of {self._origin} leaves out the assistant's tool calls; use a "
                    "template that shows them, or write them as text"
                )
        elif "</think>" in last["content"] and "</think>" not in reply and not _ends_with(prompt, "</think>"):
            # DeepSeek-R1's template drops the reasoning even of the last turn, though the model writes it.
            text = last["content"].lstrip()
            text = text.removeprefix("<think>").lstrip() if _ends_with(prompt, "<think>") else text
            return prompt, text + around_mark()[1]
        return context, reply

    def _with_reasoning_apart(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Qwen3.8's and gpt-oss's templates would show reasoning that is in the text as an answer."""
        text = message["content"].lstrip()
        reasoning, is_closed, answer = text.removeprefix("<think>").partition("</think>")
        if message["role"] != "assistant" or not (text.startswith("<think>") and is_closed):
            return message
        if any(message.get(key) for key in REASONING_KEYS):
            return message
        if not self._wants_reasoning_apart:
            return message
        return {**message, "reasoning_content": reasoning.strip(), "content": answer.lstrip("\n")}

    @cached_property
    def _is_harmony(self) -> bool:
        return any(CALL_END in source for source in self._sources.values())

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        return self._is_harmony or any(
            "reasoning_content" in source and not _SEEKS_REASONING.search(source)
            for source in self._sources.values()
        )

    def _around_mark(self, text: str) -> tuple[str, str]:
        before, found, after = text.partition(_MARK)
        if not found:
            raise InputError(f"the chat template of {self._origin} leaves out the assistant's text; mend it")
        return before, after

    def _render(
        self, chat: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any], *, add_generation_prompt: bool
    ) -> str:
        name = "tool_use" if arguments.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError(f"{self._origin} has no default chat template; save one as chat_template.jinja")
        variables = {"tools": None, "documents": None, **self._special_tokens, **arguments}
        source = self._sources[name]
        messages = [self._as_expected(message, source) for message in chat]
        try:
            text = _compile(source).render(
                variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template of {self._origin}, line {error.lineno}: {error.message}; mend it"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"the chat template of {self._origin} refused this chat ({error}); "
                "check the messages and the template's arguments"
            ) from None
        # Some templates, such as Qwen3's, pass over a role that they do not know.
        for message in chat:
            if message["role"] not in ROLES and message["content"].strip() not in text:
                raise InputError(
                    f"the chat template of {self._origin} leaves out a message with the role "
                    f"{message['role']!r:.40}; use one of {', '.join(ROLES)}"
                )
        return text

    def _as_expected(self, message: Mapping[str, Any], source: str) -> Mapping[str, Any]:
        """OpenAI's API has its own name for the system's role, and gives a call's arguments as JSON text."""
        if message["role"] == "developer" and "developer" not in source:
            return {**message, "role": "system"}
        if message["role"] == "assistant" and CALL_END in source:
            message = for_template(message)
        if isinstance(calls := message.get("tool_calls"), list):
            return {**message, "tool_calls": [_with_parsed_arguments(call) for call in calls]}
        return message


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _ends_with(text: str, mark: str) -> bool:
    return text.rstrip().endswith(mark)


def _with_parsed_arguments(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _with_parsed_arguments(call["function"])}
    if isinstance(arguments := call.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # A model's own malformed call stays as it wrote it.
            return {**call, "arguments": json.loads(arguments or "{}")}
    return call


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for other trainers' loss masks. It renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
