"""Other ways to run `primer-base`. Each function returns what `common.decoding` takes."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import FOLDER, THREADS, Feed
from mdha.models import Decoder, State
from mdha.models.mixing import Mixer

Start = Callable[[], Feed]


class Step(torch.nn.Module):
    """The model with concatenated K/V and its convolution state, giving the last logits only."""

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.model, self.empty = model, model.step(torch.zeros(1, 1, dtype=torch.long))[1].tensors
        self.empty = {k: torch.zeros_like(x if "conv" in k else x[:, :, :0]) for k, x in self.empty.items()}

    def forward(self, tokens: Tensor, state: list[Tensor]) -> list[Tensor]:
        positions = torch.arange(state[1].shape[2], device=tokens.device)[None]
        mixer = Mixer(tokens, state=State(dict(zip(self.empty, state, strict=True)), positions))
        logits = self.model._logits(self.model._hidden(tokens, mixer)[:, -1])
        return [logits, *mixer.state().tensors.values()]


def _feeding(step: Callable[[Any, list[Any]], list[Any]], empty: list[Any], convert: Callable[[Any], Any]) -> Start:
    def start() -> Feed:
        state = empty

        def feed(ids: list[int]) -> Any:
            nonlocal state
            logits, *state = step(convert([ids]), state)
            return logits

        return feed

    return start


def pytorch(model: Decoder, compiled: bool = False, device: str = "cpu") -> Start:
    step = Step(model).to(device)
    forward = torch.compile(step, dynamic=True) if compiled else step

    @torch.inference_mode()
    def run(tokens: Tensor, state: list[Tensor]) -> list[Tensor]:
        logits, *state = forward(tokens, state)
        return [logits.cpu(), *state]

    return _feeding(run, [x.to(device) for x in step.empty.values()], lambda ids: torch.tensor(ids, device=device))


def stock_export(model: Decoder) -> tuple[Path, list[np.ndarray]]:
    """What `torch.onnx.export` gives at opset 20, and its empty state."""
    step, path = Step(model).eval(), FOLDER / "stock.onnx"
    if not path.exists():
        tokens, past = torch.zeros(1, 5, dtype=torch.long), torch.export.Dim("past", min=0, max=2040)
        with torch.no_grad():
            _, *state = step(tokens[:, :3], list(step.empty.values()))
        shapes = ({1: torch.export.Dim.AUTO}, [{} if "conv" in name else {2: past} for name in step.empty])
        torch.onnx.export(step, (tokens, state), path, dynamic_shapes=shapes, opset_version=20, verbose=False)
    return path, [x.numpy() for x in step.empty.values()]


def onnxruntime(model: Decoder) -> Start:
    import onnxruntime as ort

    (path, empty), options = stock_export(model), ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return _feeding(lambda ids, state: session.run(None, dict(zip(names, [ids, *state], strict=True))), empty, np.array)


def openvino(model: Decoder) -> Start:
    """At its default precision, which is bf16 where the processor has it."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # No usage reports.
    import openvino as ov

    path, empty = stock_export(model)
    request = ov.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": THREADS}).create_infer_request()
    return _feeding(lambda ids, state: list(request.infer([ids, *state], share_inputs=True).values()), empty, np.array)
