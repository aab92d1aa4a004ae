"""A run of frames, with several in flight and the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class FrameStream:
    """A thread pulls frames from the source while up to `workers` are being computed.

    At most `depth` results exist that the consumer has not taken. Past that the source waits.
    Given `on_drop`, it never waits: the oldest result makes room, and a frame that finds every
    worker busy is replaced by the next. Its frames must then be copies.
    """

    def __init__(
        self,
        compute: Callable[[Any, Callable[[], None]], Any],
        workers: int,
        depth: int,
        on_drop: Callable[[], None] | None = None,
    ) -> None:
        self._compute = compute
        self._depth = depth
        self._on_drop = on_drop
        self._workers = workers
        self._pool = ThreadPoolExecutor(workers, "lfrt-frame")
        self._queue: deque[Future[Any]] = deque()
        self._changed = threading.Condition()
        self._ended = False

    def results(self, frames: Iterable[Any]) -> Generator[Any, None, None]:
        # A daemon, because a camera may never deliver the frame that it is waiting for.
        if self._on_drop:
            frames = self._newest(frames, self._on_drop)
        threading.Thread(target=self._pull, args=[frames], name="lfrt-source", daemon=True).start()
        try:
            while future := self._take():
                yield future.result()
        finally:
            self._end()
            self._pool.shutdown(cancel_futures=True)

    def _newest(self, frames: Iterable[Any], on_drop: Callable[[], None]) -> Iterator[Any]:
        """Whenever there is room for a frame, the last one that the source has delivered."""
        waiting: list[Any] = []
        endings: list[BaseException | None] = []

        def read() -> None:
            ending = None
            try:
                for frame in frames:
                    with self._changed:
                        if self._ended:
                            return
                        if waiting:
                            on_drop()
                        waiting[:] = [frame]
                        self._changed.notify_all()
            except BaseException as error:
                ending = error
            with self._changed:
                endings.append(ending)
                self._changed.notify_all()

        def is_due() -> bool:
            is_free = sum(not future.done() for future in self._queue) < self._workers
            return is_free and self._has_room() if waiting else bool(endings)

        threading.Thread(target=read, name="lfrt-camera", daemon=True).start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or is_due())
                if self._ended or not waiting:
                    break
                frame = waiting.pop()
            yield frame
        if endings and endings[0]:
            raise endings[0]

    def _has_room(self) -> bool:
        return len(self._queue) < self._depth or self._droppable()

    def _take(self) -> Future[Any] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._oldest_done() or (self._ended and not self._queue))
            self._changed.notify_all()
            return self._queue.popleft() if self._queue else None

    def _oldest_done(self) -> bool:
        return bool(self._queue) and self._queue[0].done()

    def _droppable(self) -> bool:
        """An error is never dropped."""
        return bool(self._on_drop) and self._oldest_done() and not self._queue[0].exception()

    def _pull(self, frames: Iterable[Any]) -> None:
        try:
            for frame in frames:
                if not self._start(frame):
                    return
        except BaseException as error:
            failure: Future[Any] = Future()
            failure.set_exception(error)
            with self._changed:
                self._queue.append(failure)
        finally:
            self._end()

    def _start(self, frame: Any) -> bool:
        taken = threading.Event()
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._has_room())
            if self._ended:
                return False
            if self._on_drop and len(self._queue) == self._depth:
                self._queue.popleft()
                self._on_drop()
            future = self._pool.submit(self._compute, frame, taken.set)
            self._queue.append(future)
        future.add_done_callback(lambda _: self._wake(taken))
        taken.wait()  # a camera may reuse its buffer as soon as it is asked for the next frame
        return True

    def _wake(self, taken: threading.Event) -> None:
        taken.set()
        with self._changed:
            self._changed.notify_all()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
