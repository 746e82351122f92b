"""`halfbyte.Policy`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte._config import Config, Overrides, load_config, native_settings
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles, describe, token_ids
from halfbyte._text import Prompt, Tokenizer
from halfbyte._text.prompts import checked_prompt, is_token_ids


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: list[int]
    """With the end token, if one was drawn."""

    logprobs: NDArray[np.float32]
    """One for each token: log-softmax(logits / temperature), whatever top-p and top-k are."""

    text: str
    """Without special tokens. Empty if the model has no tokenizer."""

    truncated: bool
    """Whether it ended at the length limit rather than with an end token or a stop."""


class Policy:
    """A model that samples and scores. Make one with `Policy.load`; threads may share it."""

    _TRAINS = False

    def __init__(self, config: Config) -> None:
        self._config = config
        self._files = ModelFiles.find(config)
        self._engine = self._files.open_engine(config, training=self._TRAINS)
        self._has_token_texts = bool(config.native["sampling"]["stop"])

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        recipe: str | None = None,
        device: str | None = None,
        *,
        set: Overrides = (),
    ) -> Self:
        """Opens a model, and quantizes it as it loads.

        Args:
            model: A Hugging Face folder or hub id, a run's checkpoint, or an adapter, which finds its base.
            recipe: A preset. By default the recipe that the folder records, or else "nvfp4".
            device: "auto" (the default), "cpu" or "cuda".
            set: Further settings, such as `{"recipe.keep_last_layers": 2}`.
        """
        return cls(load_config(None, {"model": model, "recipe": recipe, "device": device}, set))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._config.model_name}: {describe(self._engine)}>"

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> list[Completion]:
        """One completion of each prompt: text, a chat, or token ids. Repeat a prompt for several samples.

        Text becomes one user turn when the model has a chat template. A completion depends on the seed, its
        prompt and how often that prompt came earlier in the list, and on no other prompt.

        A completion ends with the token that completes a string in `stop`, or with one in `stop_token_ids`.
        By default they are the settings `sampling.stop` and `sampling.stop_token_ids`.
        """
        given = self._config.native["sampling"]
        sampling = {
            "stop": given["stop"] if stop is None else stop,
            "stop_token_ids": given["stop_token_ids"] if stop_token_ids is None else stop_token_ids,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "ignore_eos": ignore_eos,
        }
        settings = native_settings({"sampling": sampling, "rl": {"seed": seed}})
        if not -(2**63) <= int(seed) < 2**63:
            raise InputError(f"the seed is {seed}; it must fit in 64 bits with a sign")
        may_need_texts = stop is not None and not self._has_token_texts
        if may_need_texts and (stops := settings.sections()["sampling"]["stop"]):
            self._engine.set_token_texts(self._files.token_texts(stops))
            self._has_token_texts = True
        return [
            Completion(
                rollout.response,
                rollout.log_probs,
                self._files.decode_reply(rollout.response),
                rollout.truncated,
            )
            for rollout in self._engine.generate(self._encode(prompts), settings.sampling, int(seed))
        ]

    def score(
        self, prompts: Iterable[Prompt], completions: Iterable[Sequence[int]], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """The log-prob of each token of each completion, by the trainer's forward pass.

        These are the bits that `generate` reports.
        """
        tokens = [
            token_ids(completion, f"completion {index}") for index, completion in enumerate(completions)
        ]
        return self._engine.score(self._encode(prompts), tokens, temperature)

    def _encode(self, prompts: Iterable[Prompt]) -> list[list[int]]:
        """A group's prompt, which is repeated in a row, is encoded once."""
        # Equal messages may have their keys in another order, which templates show.
        runs = [
            list(run)
            for _, run in groupby(checked_prompts(prompts), lambda p: p if is_token_ids(p) else repr(p))
        ]
        distinct = [run[0] for run in runs]
        if not all(map(is_token_ids, distinct)):
            data = self._config.data
            distinct = self._tokenizer().encode_prompts(
                distinct, system=data.system_prompt, template_args=data.template_args
            )
        encoded: list[list[int]] = []
        for prompt, run in zip(distinct, runs, strict=True):
            encoded += [token_ids(prompt, f"prompt {len(encoded)}")] * len(run)
        return encoded

    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._files.need_tokenizer()
        return tokenizer if self._config.data.use_chat_template else tokenizer.without_chat_template()


def checked_prompts(prompts: Any) -> list[Any]:
    """A single prompt, given without a list around it, counts as a list of one."""
    if not isinstance(prompts, Iterable) or (isinstance(prompts, Mapping) and "input_ids" in prompts):
        raise InputError(f"prompts must be a list of texts, chats or lists of token ids, not {prompts!r:.80}")
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    if listed and isinstance(listed[0], Mapping | int | np.integer):
        listed = [listed]
    return [_checked(prompt, index) for index, prompt in enumerate(listed)]


def _checked(prompt: Any, index: int) -> Any:
    try:
        return checked_prompt(list(prompt) if isinstance(prompt, range | Iterator) else prompt)
    except InputError as error:
        raise InputError(f"prompt {index}: {error}") from None
