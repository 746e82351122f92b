"""`halfbyte.Learner`."""

import json
import logging
import math
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from halfbyte import _core
from halfbyte._config import Config, Overrides
from halfbyte._config.layers import build_config, read_layers
from halfbyte._errors import InputError
from halfbyte._hub import resolve_model
from halfbyte._model import token_ids
from halfbyte._owned import SavedFolder
from halfbyte._policy import Completion, Policy, checked_prompts
from halfbyte._records import check_free_space, staging
from halfbyte._text import Prompt
from halfbyte._text.prompts import Message, checked_messages, is_token_ids
from halfbyte._text.turns import encode_reply, encode_rest, is_begun
from halfbyte._training.folder import is_saved_by_a_run

_log = logging.getLogger("halfbyte")

Reply = Sequence[int] | str | Message | Sequence[Message]


class Learner(Policy):
    """A policy that also learns, under a loss and a loop of your own. Make one with `Learner.load`.

    Any loss of the log-probs is `score`, its derivative, `backward` and `step`. That is exact, because
    `generate`, `score` and `backward` give the same bits. Calls from several threads take turns.
    """

    _TRAINS = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._turn = threading.RLock()
        self._learner = _core.Learner(self._engine)
        state = _folder_of_state(config)
        try:
            if state:
                self._learner.reopen(state)
        except InputError as error:
            raise InputError(
                f"cannot reopen the optimizer's state: {error}\nTo start from the weights alone, "
                f"move {state}/optimizer away."
            ) from None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        recipe: str | None = None,
        device: str | None = None,
        lora: int = 0,
        set: Overrides = (),
    ) -> Self:
        """Opens a model for training. A folder that `save` wrote brings its optimizer's state and settings.

        Args:
            model: A Hugging Face folder or hub id, a run's checkpoint, an adapter, or a saved learner.
            recipe: A preset. By default the recipe that the folder records, or else "nvfp4".
            device: "auto" (the default), "cpu" or "cuda".
            lora: The rank of a new adapter, which trains while the rest is frozen. 0 trains every weight,
                unless `model` is an adapter.
            set: Further settings, such as `{"optimizer.clip_norm": 0}`.
        """
        layers = read_layers(
            None, {"model": model, "recipe": recipe, "device": device, "lora": lora or None}, set
        )
        state = _folder_of_state(build_config(layers))
        saved = _core.saved_learner_settings(state) if state else "{}"
        return cls(build_config([*read_layers(None, {}, json.loads(saved)), *layers]))

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> list[Completion]:
        """As `Policy.generate`. With no seed each call draws afresh, by a counter that `save` keeps."""
        with self._turn:
            used = self._learner.seed if seed is None else seed
            completions = super().generate(prompts, max_tokens, temperature, used, ignore_eos, **sampling)
            if seed is None:
                self._learner.advance_seed()
            return completions

    def score(
        self, prompts: Iterable[Prompt], completions: Iterable[Reply], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """As `Policy.score`. A completion may also be a turn's text or message, and gets its end token."""
        pairs = self._pairs(prompts, completions)
        with self._turn:
            return self._engine.score(*pairs, temperature)

    def backward(
        self,
        prompts: Iterable[Prompt],
        completions: Iterable[Reply],
        weights: Iterable[ArrayLike],
        temperature: float = 1.0,
    ) -> list[NDArray[np.float32]]:
        """Adds the gradient of -sum(weights * log-probs), and returns the log-probs.

        `weights` has an array for each completion, with a value for each token: minus the derivative of your
        loss with respect to that log-prob. Gradients add up until `step`. A refused call adds nothing.
        """
        if not isinstance(weights, Iterable):
            raise InputError(f"weights must have an array for each completion, unlike {weights!r:.80}")
        arrays = [_token_weights(each, index) for index, each in enumerate(weights)]
        pairs = self._pairs(prompts, completions)
        with self._turn:
            return self._learner.backward(*pairs, arrays, temperature)

    def step(self, lr: float | None = None) -> dict[str, Any]:
        """Clips the gradient, updates the weights, and quantizes them for the next `generate` and `score`.

        Args:
            lr: By default `optimizer.lr`, under its warm-up and decay.

        Returns:
            "step", "lr", "grad_norm" (before clipping) and "updates_skipped". The last is 1 if the norm was
            not finite, in which case the gradient is dropped and no weight changes.
        """
        lr = _numbers(lr[()] if isinstance(lr, np.ndarray) else lr)
        if not isinstance(lr, numbers.Real | None):
            raise InputError(f"the learning rate is {lr!r:.80}; it must be a number")
        with self._turn:
            rate = self._learner.learning_rate if lr is None else float(lr)
            norm, step = self._learner.step(rate), self._learner.steps
        if is_skipped := not math.isfinite(norm):
            _log.warning(f"step {step}: the gradient was not finite, so its update was skipped")
        return {"step": step, "lr": rate, "grad_norm": norm, "updates_skipped": int(is_skipped)}

    def save(self, folder: str | os.PathLike[str], *, optimizer: bool = True) -> Path:
        """Writes a Hugging Face folder, or an adapter as PEFT does, and returns its path.

        The optimizer's state goes in a subfolder. It replaces an earlier save. If another's model is there,
        it goes beside it, as FOLDER-2.
        """
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        if self._config.has_adapter and path.resolve() == self._files.folder.resolve():
            raise InputError(
                f"{path} is the adapter's base, which it cannot do without; choose another folder"
            )
        if is_saved_by_a_run(path):
            raise InputError(f"{path} is what a training run saved, and would be lost; choose another folder")
        with self._turn, staging(path) as staged:
            needed = self._files.trained_bytes(self._config) + self._files.rounding_bytes(self._config)
            needed += optimizer * self._engine.state_bytes
            check_free_space(path.parent, needed, "the learner", "choose another folder")
            if self._learner.has_gradient:
                _log.warning("the gradient that backward has added is not saved; call step first to keep it")
            self._learner.save(staged, optimizer)
            self._files.complete(staged, self._config.native["sampling"]["stop_token_ids"])
            saved = SavedFolder(path).replace(staged)
        if saved != path:
            _log.warning(f"{path} holds files that Halfbyte did not write, so the learner is in {saved}")
        return saved

    def _pairs(
        self, prompts: Iterable[Prompt], completions: Iterable[Reply]
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Prompts and completions as tokens."""
        if not isinstance(completions, Iterable):
            raise InputError(f"completions must be a list, with one for each prompt, not {completions!r:.80}")
        given = checked_prompts(prompts)
        encoded, tokens = self._encode(given), []
        for index, each in enumerate([completions] if isinstance(completions, str) else completions):
            if isinstance(each, list | tuple) and len(each) == 1 and isinstance(each[0], Mapping):
                each = each[0]
            if not isinstance(each, str | Mapping):
                tokens.append(token_ids(each, f"completion {index}"))
            elif index >= len(given):
                tokens.append([])  # The engine refuses their number.
            else:
                try:
                    encoded[index], reply = self._encode_turn(given[index], encoded[index], each)
                except InputError as error:
                    raise InputError(f"completion {index}: {error}") from None
                tokens.append(reply)
        return encoded, tokens

    def _encode_turn(
        self, prompt: Any, encoded: list[int], reply: str | Message
    ) -> tuple[list[int], list[int]]:
        tokenizer, data = self._tokenizer(), self._config.data
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(reply, str) and (is_token_ids(chat) or is_begun(chat)):
            return encoded, encode_rest(tokenizer, reply)
        (turn,) = checked_messages(
            [{"role": "assistant", "content": reply} if isinstance(reply, str) else reply]
        )
        if is_token_ids(chat) or turn["role"] != "assistant":
            raise InputError("a message must be the assistant's, and its prompt text or a chat")
        return encode_reply(tokenizer, [*chat, turn], data.system_prompt, data.template_args)


def _folder_of_state(config: Config) -> Path | None:
    """Where `save` would have put the state of what now trains. A new adapter has none."""
    if adapter := config.native["lora"]["adapter"]:
        return Path(adapter)
    if config.has_adapter:
        return None
    return resolve_model(config.model.path, weights=False, revision=config.model.revision)


def _numbers(values: Any) -> Any:
    """NumPy would refuse a tensor that has a gradient or is on a GPU, and would drop an array's mask."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values.filled(0) if hasattr(values, "filled") else values
    if isinstance(values, list | tuple):
        return [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return values.tolist() if hasattr(values, "tolist") else values


def _token_weights(values: ArrayLike, index: int) -> NDArray[np.float32]:
    """The engine checks their number, and that they are finite."""
    try:
        array = np.asarray(_numbers(list(values) if isinstance(values, Iterator) else values))
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(
            f"the weights of completion {index} must be a number for each of its tokens, not {values!r:.80}"
        )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)
