"""Judges rollouts by playing them, turn by turn, with a user's environment or tools."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._data import TokenizedDataset, tokenize
from halfbyte._data.dataset import Dataset
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._rewards import Grade, RewardPool
from halfbyte._rewards.calling import failure_of
from halfbyte._text.prompts import is_token_ids
from halfbyte._text.replies import ReplyReader
from halfbyte._tools.toolbox import Toolbox
from halfbyte._training.episode import Episode, Seat, Stage
from halfbyte._training.exchange import Group
from halfbyte._training.grading import Grading
from halfbyte._training.step_episode import StepEnvironment, StepEpisode
from halfbyte._training.tool_episode import ToolEpisode
from halfbyte._user_code import EventLoop, HostThread

_log = logging.getLogger("halfbyte")

# Failures that stop a run: with no episode ever completed, and in a row after one was.
_PATIENCE_AT_START = 64
_PATIENCE_LATER = 1024
_SECONDS_TO_CLOSE = 2.0
_SECONDS_BETWEEN_LOOKS_AT_REWARDS = 0.005


class EnvironmentJudge:
    """Every episode has a thread. Reward functions are called when all of a group's have ended."""

    def __init__(self, config: Config, files: ModelFiles) -> None:
        self._config, self._files = config, files
        self._stack = ExitStack()
        self._playing: dict[Episode, threading.Thread] = {}
        self._episodes: dict[tuple[int, int], Episode] = {}
        self._awaiting_group: dict[int, list[Episode]] = defaultdict(list)
        self._has_succeeded = False
        self._failed_in_a_row = 0
        self._last_failure = ""
        self._counts: dict[str, int] = defaultdict(int)

    def __enter__(self) -> Self:
        config, files = self._config, self._files
        with ExitStack() as stack:
            host, loop = HostThread(), EventLoop()
            stack.callback(loop.close)
            stack.callback(host.close)
            max_tokens = max(config.native["sampling"]["max_tokens"], config.eval.max_tokens or 0)
            self._stage = Stage(files, config.data, ReplyReader(files.tokenizer), host, loop, max_tokens)
            self._source: StepEnvironment | Toolbox
            beside_environments = None
            if config.tools.are_used:
                self._source = Toolbox(config.tools, config.environment.args, host, loop)
                stack.callback(self._source.close)
                self._players, self._own_rewards = 1, self._source.reward_names
                if not config.data.use_chat_template:
                    raise InputError(
                        "tools reach the model through its chat template; unset data.use_chat_template"
                    )
                if self._source.all_schemas:
                    self._stage.reader.check_calls()
                if config.tools.environment_factory:
                    beside_environments = loop, self._source.runners[0]
            else:
                self._source = StepEnvironment(config.environment)
                self._players, self._own_rewards = self._source.players, [self._source.name]
            self._grading: Grading | None = None
            if config.reward.functions:
                pool = stack.enter_context(RewardPool(config.reward, beside_environments, self._own_rewards))
                self._grading = Grading(pool, config, files)
                if self._own_rewards:
                    _log.info(f"the reward is the sum of {', '.join(self.reward_names)}")
            elif not self._own_rewards:
                raise InputError(
                    "there is no reward; pass --reward, or give the environment a method get_reward"
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        threads = list(self._playing.values())
        for episode in list(self._playing):
            self._drop(episode)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._stack.__exit__(error_type, *details)  # type: ignore[arg-type]
        if error_type is None and self._failed_in_a_row and not self._has_succeeded:
            raise self._hopeless()

    @property
    def reward_names(self) -> list[str]:
        return [*self._own_rewards, *(self._grading.pool.tally.names if self._grading else [])]

    def prepare(self, data: TokenizedDataset, group_size: int) -> TokenizedDataset:
        if group_size % self._players:
            raise InputError(
                f"an episode takes {self._players} of a prompt's {group_size} rollouts, one a player; "
                f"make rl.group and eval.samples multiples of {self._players}"
            )
        if self._grading:
            self._grading.pool.check(data.rows)
        if not isinstance(self._source, Toolbox):
            return data
        for row in data.rows:
            self._source.kind_of(row)
            if is_token_ids(row.prompt):
                raise InputError(
                    f"{row.origin}: the prompt is token ids, so tools cannot be added; give a chat"
                )
        settings = self._config.data
        arguments = {**settings.template_args, "tools": self._source.all_schemas or None}
        data = tokenize(
            Dataset(data.rows, []), self._files.tokenizer, replace(settings, template_args=arguments)
        )
        for note in data.notes:
            _log.info(f"with the tools, {note}")
        return data

    def start(self, group: Group) -> None:
        for first in range(0, len(group.samples), self._players):
            episode = (
                ToolEpisode(self._stage, group, first, self._source)
                if isinstance(self._source, Toolbox)
                else StepEpisode(self._stage, group, first, self._source)
            )
            self._episodes.update({(id(group), seat.sample): episode for seat in episode.seats})
            self._playing[episode] = threading.Thread(
                target=self._run, args=(episode,), name="episode", daemon=True
            )
            self._playing[episode].start()

    def take_turn(self, group: Group, turn: _core.Turn) -> None:
        self._episodes[id(group), turn.sample].take_turn(turn.sample, turn.tokens, turn.truncated)

    def abandon(self, group: Group) -> None:
        for sample in range(len(group.samples)):
            if episode := self._episodes.get((id(group), sample)):
                self._drop(episode)
        for episode in self._awaiting_group.pop(id(group), []):
            episode.release()

    def poll(self, timeout: float) -> None:
        pool = self._grading.pool if self._grading else None
        if pool and pool.pending:
            timeout = min(timeout, _SECONDS_BETWEEN_LOOKS_AT_REWARDS)
        elif not self._playing:
            timeout = 0.0
        self._stage.host.do_posted_work(timeout)
        for episodes, grades in pool.poll() if pool else ():
            for (episode, seat), grade in zip(_seats(episodes), grades, strict=True):
                self._finish(episode, seat, grade)
            for episode in episodes:
                episode.release()

    def take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, defaultdict(int)

        def ratio(count: str, of: str) -> float:
            return counts[count] / counts[of] if counts[of] else math.nan

        metrics = self._grading.take_metrics() if self._grading else {}
        metrics["rewards_timed_out"] = metrics.get("rewards_timed_out", 0) + counts["timeouts"]
        metrics["turns_mean"] = ratio("turns", "rollouts")
        if isinstance(self._source, Toolbox):
            metrics["tool_calls_mean"] = ratio("tool_calls", "rollouts")
            metrics["tool_errors"] = counts["tool_errors"]
            metrics["tool_error_fraction"] = ratio("tool_errors", "tool_calls")
        return metrics

    def _run(self, episode: Episode) -> None:
        failure = None
        try:
            episode.play()
        except BaseException as error:  # Even sys.exit() must end the episode, or the run would wait for it.
            failure = error
        self._stage.host.post(partial(self._end, episode, failure))

    def _drop(self, episode: Episode) -> None:
        episode.cancel()
        del self._playing[episode]
        for seat in episode.seats:
            del self._episodes[id(episode.group), seat.sample]

    def _end(self, episode: Episode, error: BaseException | None) -> None:
        if episode not in self._playing:
            episode.release()
            return
        self._drop(episode)
        group = episode.group
        for seat in episode.seats:
            self._counts["rollouts"] += 1
            for name in ("turns", "tool_calls", "tool_errors"):
                self._counts[name] += getattr(group.samples[seat.sample], name)
        if error is None:
            self._has_succeeded, self._failed_in_a_row = True, 0
        else:
            self._count_failure(episode, error)
        if error is None and self._grading:
            self._awaiting_group[id(group)].append(episode)
        else:
            for seat in episode.seats:
                self._finish(episode, seat, Grade() if error is None else Grade(math.nan))
            episode.release()
        is_last = not any((id(group), sample) in self._episodes for sample in range(len(group.samples)))
        if is_last and self._grading and (episodes := self._awaiting_group.pop(id(group), None)):
            episodes.sort(key=lambda ended: ended.seats[0].sample)
            self._grading.submit(
                episodes, group, [ended.completion(seat) for ended, seat in _seats(episodes)]
            )

    def _finish(self, episode: Episode, seat: Seat, grade: Grade) -> None:
        """Adds the environment's own reward. A rollout to which no reward applies has failed."""
        scores = seat.scores | grade.scores
        if math.isnan(grade.reward) or not any(name in scores for name in self.reward_names):
            episode.group.finish(seat.sample, Grade(math.nan))
        else:
            episode.group.finish(
                seat.sample, Grade(grade.reward + sum(seat.scores.values()), scores, grade.notes)
            )

    def _count_failure(self, episode: Episode, error: BaseException) -> None:
        cause, timed_out = failure_of(error)
        self._counts["timeouts"] += timed_out
        if timed_out:
            cause += f"; see {'tools' if isinstance(self._source, Toolbox) else 'environment'}.timeout"
        message = f"the environment failed on {episode.group.row.origin}:\n{cause}"
        if not self._last_failure:
            _log.warning(f"{message}\nFurther failures are only counted.")
        self._last_failure = message
        self._failed_in_a_row += 1
        # Failures that come at once say little about the episodes that are still being played.
        patience = _PATIENCE_LATER if self._has_succeeded else _PATIENCE_AT_START
        if self._failed_in_a_row >= patience + len(self._playing):
            raise self._hopeless()

    def _hopeless(self) -> InputError:
        return InputError(f"the last {self._failed_in_a_row} episodes all failed; {self._last_failure}")


def _seats(episodes: Iterable[Episode]) -> list[tuple[Episode, Seat]]:
    return [(episode, seat) for episode in episodes for seat in episode.seats]
