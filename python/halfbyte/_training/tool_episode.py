"""Plays a rollout with tools: answers the model's calls until it makes none."""

from dataclasses import replace
from typing import Any

from halfbyte._data.tokenized import template_args_of
from halfbyte._errors import InputError
from halfbyte._rewards import Completion
from halfbyte._text import Message
from halfbyte._text.answers import Response
from halfbyte._text.replies import ParsedReply
from halfbyte._tools.toolbox import Session, Toolbox
from halfbyte._training.episode import Episode, Seat, Stage
from halfbyte._training.exchange import Group

_MOST_CHARACTERS_IN_A_TOKEN = 128


class ToolEpisode(Episode):
    def __init__(self, stage: Stage, group: Group, first: int, toolbox: Toolbox) -> None:
        super().__init__(stage, group, first, players=1)
        self._toolbox = toolbox
        self._session: Session | None = None
        self._prompt: list[Message] = []
        self._observation = self._answer = ""

    def play(self) -> None:
        (seat,), row, settings = self.seats, self.group.row, self._toolbox.settings
        sample = self.group.samples[seat.sample]
        self._session = session = self._toolbox.open(row)
        self._observation = session.reset(row)
        chat: Any = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        self._prompt = [*chat[:-1], {**chat[-1], "content": chat[-1]["content"] + self._observation}]
        if not any(message["content"].strip() for message in self._prompt):
            raise InputError("the row has no prompt, and reset returned none; see data.prompt_column")
        arguments = template_args_of(row, self._stage.data) | {"tools": session.schemas or None}
        is_as_loaded = not settings.environment_factory and not row.columns.get("tools")
        tokens = self.group.prompt if is_as_loaded else self._encode_prompt(self._prompt, arguments)

        answers: list[Message] = []
        while replies := self._ask({0: tokens}):
            reply = replies[0]
            parsed = ParsedReply("", reply.text, [])
            if session.schemas:
                parsed = self._stage.reader.parse(reply.tokens, seat.open_reasoning, session.schemas)
            # Mistral's template wants ids of nine characters.
            ids = [f"call{sample.tool_calls + index:05d}"[-9:] for index in range(len(parsed.calls))]
            seat.messages += [*answers, _assistant_message(parsed, ids)]
            # What a call holds is not the answer.
            self._answer = Response(reply.text, parsed.content or " ") if parsed.calls else reply.text
            if not parsed.calls or reply.truncated or sample.turns == settings.max_turns:
                break
            results = session.answer(parsed.calls)
            sample.tool_calls += len(results)
            sample.tool_errors += sum(result.is_error for result in results)
            answers = [
                {
                    "role": "tool",
                    "name": call.name or "unknown",
                    "tool_call_id": id,
                    "content": self._limited(result.text),
                }
                for call, id, result in zip(parsed.calls, ids, results, strict=True)
            ]
            tokens = self._encode_turn(answers, reply, arguments)
        seat.scores = session.own_scores()

    def release(self) -> None:
        if self._session:
            self._session.close()

    def completion(self, seat: Seat) -> Completion:
        environment = self._session.environment if self._session else None
        return replace(
            super().completion(seat), text=self._answer, prompt=self._prompt, environment=environment
        )

    def _opening(self, tokens: list[int]) -> str:
        return f"{self._observation}\n\n" if self._observation else ""

    def _limited(self, text: str) -> str:
        """A tool may return anything: far more than could fit, or half of a surrogate pair."""
        limit = self._toolbox.settings.max_reply_tokens or self._stage.max_tokens
        text = text[: limit * _MOST_CHARACTERS_IN_A_TOKEN].encode(errors="backslashreplace").decode()
        if len(text.encode()) <= limit or len(tokens := self._tokenizer().encode(text)) <= limit:
            return text
        return self._tokenizer().decode(tokens[:limit], skip_special=False).rstrip("\ufffd") + "\n[truncated]"


def _assistant_message(parsed: ParsedReply, ids: list[str]) -> Message:
    """As transformers parses a reply for TRL. A call that cannot be read is not among the calls."""
    message: dict[str, Any] = {"role": "assistant", "content": parsed.content}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    calls = [
        {"type": "function", "id": id, "function": {"name": call.name, "arguments": call.arguments}}
        for call, id in zip(parsed.calls, ids, strict=True)
        if not call.error
    ]
    return message | ({"tool_calls": calls} if calls else {})
