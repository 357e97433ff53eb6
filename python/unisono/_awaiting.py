"""`await future`, for asyncio."""

import asyncio
import contextlib
from collections.abc import Generator

from unisono._core import Future


def steps_of(future: Future) -> Generator[object, None, Future]:
    if not future.ready():
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_error: object) -> None:
            # The loop may have closed, and a callback that raised would abort the communicator.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(ended.set)

        future.on_done(wake)
        yield from ended.wait().__await__()
    future.wait()
    return future
