"""A stand-in for CUDA graphs on the CPU, so that the real capture and replay code runs with interpreted kernels.

Like a graph, it repeats the recorded operations on the recorded tensors, and never runs the Python between them again.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class RecordedGraph(TorchDispatchMode):
    recording = None

    def capture_begin(self, *_, **__):
        self.operations = []
        RecordedGraph.recording = self.__enter__()

    def capture_end(self):
        RecordedGraph.recording = self.__exit__(None, None, None)

    def replay(self):
        for operation in self.operations:
            operation()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})

        def repeat():
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs or {})), strict=True):
                if old.data_ptr() != new.data_ptr():  # neither a view nor an operation in place
                    old.copy_(new)

        self.operations.append(repeat)
        return result


def use_recorded_graphs(monkeypatch):
    launch = InterpretedFunction.run

    def recorded_launch(*args, **options):
        if RecordedGraph.recording:
            RecordedGraph.recording.operations.append(partial(launch, *args, **options))
        else:
            launch(*args, **options)

    monkeypatch.setattr(InterpretedFunction, "run", recorded_launch)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    for name in ("graph_pool_handle", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
