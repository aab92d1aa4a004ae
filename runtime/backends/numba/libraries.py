"""Which library runs each piece of a stage that the kernels leave."""

from functools import cached_property
from importlib.util import find_spec

from lfrt.core.aliases import Arrays
from lfrt.core.precisions import FP32
from lfrt.runtime.backends.numba.steps import LibraryPiece
from lfrt.runtime.backends.onnxruntime import OnnxRuntime
from lfrt.runtime.backends.openvino import OpenVino
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.fallbacks import Runner

FASTER_IN_OPENVINO = frozenset(("Conv", "ConvTranspose", "GridSample", "MatMul", "Resize"))
SMALLEST_FOR_OPENVINO = 2**18  # bytes of a piece's tensors that repay its slower start
TENSORS_ALIVE = 1.5  # within a piece, as a rule


class Libraries:
    """ONNX Runtime's pieces share their memory, and each of OpenVINO's keeps its own. So OpenVINO
    takes a piece only if it is the faster, and only while `spare_bytes` last."""

    def __init__(self, bundle: Bundle, device: Device, spare_bytes: float) -> None:
        self._bundle = bundle
        self._device = device
        self._spare_bytes = spare_bytes
        self._onnxruntime = OnnxRuntime(bundle, FP32, device, ())

    @cached_property
    def _openvino(self) -> OpenVino | None:
        return OpenVino(self._bundle, FP32, self._device, ()) if find_spec("openvino") else None

    def runner_for(self, piece: LibraryPiece, arrays: Arrays) -> Runner:
        own_bytes = TENSORS_ALIVE * piece.inner_bytes
        is_large = sum(array.nbytes for array in arrays.values()) >= SMALLEST_FOR_OPENVINO
        is_faster = is_large and not FASTER_IN_OPENVINO.isdisjoint(piece.operators)
        if is_faster and own_bytes <= self._spare_bytes and self._openvino:
            self._spare_bytes -= own_bytes
            return self._openvino.runner_for(piece.model, arrays)
        return self._onnxruntime.runner_for(piece.model, arrays)
