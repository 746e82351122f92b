"""Carries the engine's news to the requests that wait for it, within the event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from halfbyte import _core
from halfbyte._serve.errors import ApiError


class Bridge:
    def __init__(self, service: _core.Service) -> None:
        self.service = service
        self.owners: dict[int, Generation] = {}
        self._weights_outcome: asyncio.Future[bytes] | None = None

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self.service.doorbell, self._deliver)

    def submit(
        self,
        prompts: Sequence[list[int]],
        sampling: _core.Sampling,
        seed: int,
        top: int,
        incremental: bool,
        prompt_top: int | None,
    ) -> "Generation":
        first = self.service.submit(prompts, sampling, seed, top, incremental, prompt_top)
        if first is None:
            raise ApiError(429, "the queue is full; try again, or raise --max-queue", "queue_full")
        return Generation(self, range(first, first + len(prompts)))

    async def load_weights(self, folder: Path, version: int | None) -> int:
        if self._weights_outcome:
            raise ApiError(409, "other weights are being loaded; wait for their reply", "update_in_progress")
        current = self.service.status()["version"]
        version = current + 1 if version is None else version
        if not current < version < 2**31:  # Cached pages are told apart by their version.
            raise ApiError(400, f"version must be above {current}, and below 2^31", param="version")
        self._weights_outcome = asyncio.get_running_loop().create_future()
        self.service.load_weights(folder, version)
        if error := await asyncio.shield(self._weights_outcome):
            raise ApiError(400, error.decode(errors="replace"), "weights_refused", "path")
        return version

    def abort_all(self, error: ApiError) -> None:
        for generation in set(self.owners.values()):
            generation.abort(error)

    def _deliver(self) -> None:
        pieces, weights_error = self.service.take_news()
        for stream, piece in pieces.items():
            if owner := self.owners.get(stream):
                owner.receive(stream, piece)
        if weights_error is not None and self._weights_outcome:
            self._weights_outcome.set_result(weights_error)
            self._weights_outcome = None


class Generation:
    """One request's samples. Whoever reads them drops each when it has had enough, and closes them all."""

    def __init__(self, bridge: Bridge, streams: range) -> None:
        self._bridge, self._first, self._open = bridge, streams.start, set(streams)
        self._unread: list[tuple[int, _core.Piece]] = []
        self._has_news = asyncio.Event()
        self._error: ApiError | None = None
        bridge.owners.update(dict.fromkeys(streams, self))

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, _core.Piece]]]:
        """Whatever has come since the last turn, with each piece's place among the samples."""
        while self._open or self._error:
            await self._has_news.wait()
            self._has_news.clear()
            if self._error:
                raise self._error
            unread, self._unread = self._unread, []
            yield [(stream - self._first, piece) for stream, piece in unread if stream in self._open]

    def receive(self, stream: int, piece: _core.Piece) -> None:
        if piece.error:
            self.abort(ApiError(500, piece.error))
        else:
            self._unread.append((stream, piece))
            self._has_news.set()

    def drop(self, index: int) -> None:
        stream = self._first + index
        self._open.remove(stream)
        del self._bridge.owners[stream]
        self._bridge.service.cancel(stream)

    def close(self) -> None:
        for stream in list(self._open):
            self.drop(stream - self._first)

    def abort(self, error: ApiError) -> None:
        self.close()
        self._error = error
        self._has_news.set()
