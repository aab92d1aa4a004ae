"""Several models as one engine. Each takes the views of the one before."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.engine import Engine
from lfrt.runtime.input.cameras import Frames
from lfrt.runtime.input.format import FrameFormat
from lfrt.runtime.request import Call, Relay, Request
from lfrt.runtime.stats import Stats, chained


class Chain(Engine):
    def __init__(self, engines: Sequence[Engine]) -> None:
        """It closes them too. It takes frames in the first one's format."""
        *self._earlier, self._last = engines
        first = engines[0]
        self._describe(
            reduce(joined, (engine.manifest for engine in engines)),
            first._device,
            self._last.backend,
            " + ".join(dict.fromkeys(engine.precision for engine in engines)),
        )
        self._format = first._format
        self._runs_each_view = self._last._runs_each_view
        self._executor = self._last._executor
        self._recorder = self._last._recorder

    @property
    def _first(self) -> Engine:
        return self._earlier[0]

    def _request(self, frames: Frames, call: Call, form: FrameFormat, relay: Relay) -> Request:
        """This runs the earlier models. Their views stay in the grid's order, on the device."""
        order = form.order
        caller = None
        images = call.images
        for engine in self._earlier:
            inner = Call(stream=call.stream, images=images)
            request = engine._request(frames, inner, form, Relay(caller, stays_on_device=True))
            frames = engine._answer(request)
            caller = request.caller
            images = {}
            form = FrameFormat(form.channel_order, form.depth(request.cameras[0].dtype))
        last_relay = Relay(caller, result_order=order)
        return self._last._request(frames, replace(call, images={}), form, last_relay)

    def watch(self, progress: Callable[[float], object]) -> None:
        for engine in (*self._earlier, self._last):
            engine.watch(progress)

    def _counted(self) -> Stats:
        return reduce(chained, (engine._counted() for engine in (*self._earlier, self._last)))

    def reset_stats(self) -> None:
        for engine in (*self._earlier, self._last):
            engine.reset_stats()

    def close(self) -> None:
        for engine in (*self._earlier, self._last):
            engine.close()


def joined(first: Manifest, second: Manifest) -> Manifest:
    before = first.description.on(second.description.grid.cameras)
    after = second.description.on(before.grid.result)
    # Where only the later model adds views, the cameras stand where it has them.
    places = before.camera_places or after.camera_places
    description = replace(
        after,
        views_in=before.views_in,
        camera_places=places,
        each_view=before.each_view and after.each_view,
        scale=first.description.scale * second.description.scale,
        inputs=first.description.inputs,
        watches=first.description.watches + second.description.watches,
    )
    return replace(
        second,
        name=f"{first.name} + {second.name}",
        description=description,
        random_weights=first.random_weights or second.random_weights,
    )
