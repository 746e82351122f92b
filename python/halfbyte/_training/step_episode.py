"""Plays an environment that has `reset` and `step`."""

import copy
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from halfbyte._config.sections import EnvironmentSettings
from halfbyte._errors import InputError
from halfbyte._model import token_ids
from halfbyte._rewards.loading import load_named
from halfbyte._rewards.settings import name_of
from halfbyte._text.prompts import checked_prompt, is_token_ids
from halfbyte._training.episode import Episode, Seat, Stage
from halfbyte._training.exchange import Group
from halfbyte._user_code import CallThread


class StepEnvironment:
    """The user's class, checked."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        factory = (
            load_named(settings.factory, "environment")
            if isinstance(settings.factory, str)
            else settings.factory
        )
        try:
            inspect.signature(factory).bind(**settings.args)
        except TypeError as error:
            raise InputError(f"the environment cannot be made ({error}); mend environment.args") from None
        self.players = getattr(factory, "players", 1)
        if not isinstance(self.players, int) or self.players < 1:
            raise InputError(
                f"the environment's `players` is {self.players!r}; it must be a whole number from 1"
            )
        self.make, self.name, self.timeout = (
            partial(factory, **settings.args),
            name_of(factory),
            settings.timeout,
        )


class StepEpisode(Episode):
    """Its environment has a thread of its own, so one that waits holds up no other."""

    def __init__(self, stage: Stage, group: Group, first: int, environment: StepEnvironment) -> None:
        super().__init__(stage, group, first, environment.players)
        self._kind = environment
        self._thread = CallThread()

    def play(self) -> None:
        try:
            environment = self._call(self._kind.make)
            try:
                self._play(environment)
            finally:
                if hasattr(environment, "close"):
                    self._call(environment.close)
        finally:
            self._thread.close()

    def _play(self, environment: Any) -> None:
        if not hasattr(environment, "step"):
            raise InputError(
                "it has no method `step`; if its methods are tools, give it as environment_factory"
            )
        row, name = self.group.row, self._kind.name
        for seat in self.seats:
            seat.scores[name] = 0.0
        own_row = copy.deepcopy({**row.columns, "prompt": row.prompt, "ground_truth": row.label})
        shown = self._call(environment.reset, own_row)
        while replies := self._show(self._by_player(shown, "observations")):
            result = self._call(environment.step, replies[0] if len(self.seats) == 1 else replies)
            if not isinstance(result, tuple) or len(result) != 3:
                raise InputError(f"step returned {reprlib.repr(result)}; return (observation, reward, done)")
            shown, rewards, done = result
            for player, reward in self._by_player(rewards, "rewards").items():
                if not hasattr(reward, "__float__") or not math.isfinite(reward):
                    raise InputError(
                        f"step returned the reward {reprlib.repr(reward)}; return a finite number"
                    )
                self.seats[player].scores[name] += float(reward)
            if done:
                break

    def _by_player(self, value: Any, what: str) -> Mapping[int, Any]:
        players = range(len(self.seats))
        if len(players) == 1:
            return {0: value}
        if not isinstance(value, Mapping) or not all(player in players for player in value):
            raise InputError(
                f"the {what} are {reprlib.repr(value)}; give a dict whose keys are among {[*players]}"
            )
        return value

    def _show(self, observations: Mapping[int, Any]) -> dict[int, Any] | None:
        if not observations:
            raise InputError("no player has an observation, although the episode is not done")
        encoded = {player: self._encode(self.seats[player], shown) for player, shown in observations.items()}
        replies = self._ask({player: tokens for player, (tokens, _) in encoded.items()})
        for player, reply in (replies or {}).items():
            self.seats[player].messages += [*encoded[player][1], {"role": "assistant", "content": reply.text}]
        return replies

    def _encode(self, seat: Seat, observation: Any) -> tuple[list[int], list[Any]]:
        """An observation's tokens, and the messages that it adds after the prompt."""
        if observation is None and seat.reply is None:
            return self.group.prompt, []
        is_empty_text = isinstance(observation, str) and not observation
        shown: Any = "" if is_empty_text else checked_prompt(observation)
        if shown and is_token_ids(shown):
            return token_ids(shown, "the observation"), []
        if seat.reply is None:
            return self._encode_prompt(shown, self._stage.data.template_args), []
        messages = [{"role": "user", "content": shown}] if isinstance(shown, str) else shown
        return self._encode_turn(messages, seat.reply, self._stage.data.template_args), messages

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._stage.loop.call(self._thread, partial(function, *arguments), self._kind.timeout)
