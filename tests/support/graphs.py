"""Stands in for CUDA graphs where there is no GPU.

A capture records PyTorch's operations and our launches with the memory that they use, and leaves
all older memory as it found it. A replay repeats them, and runs no other Python.
"""

import collections
import contextlib
import functools
import traceback
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

META = torch.device("meta")


def _alias(tensor):
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    capturing = None
    replays = 0

    def __init__(self, *_, **__):
        super().__init__()
        self.steps, self._before = [], {}

    def register_generator_state(self, _):
        pass

    def reset(self):
        self.steps.clear()

    def replay(self):
        Graph.replays += 1
        with torch.no_grad():
            for step in self.steps:
                step()

    @contextlib.contextmanager
    def capture(self, *_, **__):
        Graph.capturing = self
        try:
            with self:
                yield
        finally:
            Graph.capturing = None
        for storage, content in filter(None, self._before.values()):
            storage.copy_(content)

    def remember(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_upload = operation is torch.ops.aten.lift_fresh.default and args[0].dim()
        if is_upload or operation is torch.ops.aten._local_scalar_dense.default:
            frames = traceback.extract_stack()[-2::-1]
            caller = next(f for f in frames if "/torch/" not in f[0] and "/compat/" not in f[0])
            assert "/moe_plugin/" not in caller[0], f"{operation} in a capture, at {caller}"
        is_meta = (kwargs or {}).get("device") == META or any(t.is_meta for t in _tensors(args))
        if operation.is_view or operation.namespace == "profiler" or is_meta:
            return operation(*args, **kwargs or {})
        return self.record(operation, args, kwargs or {})

    def record(self, operation, args, kwargs):
        self.remember(inputs := _tensors((args, kwargs)))
        result = operation(*args, **kwargs)
        known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for tensor in _tensors(result):
            self._before.setdefault(tensor.untyped_storage().data_ptr(), None)
        fresh = [t.untyped_storage().data_ptr() not in known for t in _tensors(result)]
        held = tree_map_only(torch.Tensor, _alias, (args, kwargs, _tensors(result)))
        self.steps.append(functools.partial(_repeat, operation, *held, fresh))
        return result


def _repeat(operation, args, kwargs, outputs, fresh):
    result = operation(*args, **kwargs)
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject):  # a collective
            torch.distributed.Work.unbox(work).wait()
    for output, value, is_fresh in zip(outputs, _tensors(result), fresh, strict=True):
        if is_fresh:
            output.copy_(value)


def _recorded(launch):
    def recorder(*args):
        if (graph := Graph.capturing) is None:
            return launch(*args)
        with _disable_current_modes():
            graph.remember(_tensors(getattr(args[-1], "tensors", args[-1])))
            held = (*args[:-1], tree_map_only(torch.Tensor, _alias, args[-1]))
            graph.steps.append(functools.partial(launch, *held))
            return launch(*args)

    return recorder


def as_one_launch(stand_in, *args, **kwargs):
    """Call a stand-in for a native kernel. It may read its operands, so a replay calls it again."""
    if (graph := Graph.capturing) is None:
        return stand_in(*args, **kwargs)
    with _disable_current_modes():
        return graph.record(stand_in, args, kwargs)


def _refused_in_capture(function):
    def refusing(*args):
        assert Graph.capturing is None, f"{function.__name__} ran in a capture"
        return function(*args)

    return refusing


@contextlib.contextmanager
def emulated_graphs():
    from moe_plugin.backends.cuda.driver import Driver
    from moe_plugin.backends.cuda.launch import CudaKernels
    from moe_plugin.backends.gpu import capture
    from moe_plugin.backends.triton.dispatch import Dispatch

    with (
        mock.patch.object(CudaKernels, "_launch", _recorded(CudaKernels._launch)),
        mock.patch.object(Dispatch, "launch", _recorded(Dispatch.launch)),
        mock.patch.object(Driver, "_load", _refused_in_capture(Driver._load)),
        mock.patch.multiple(capture, is_capturing=lambda _: Graph.capturing is not None),
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=Graph.capture),
    ):
        yield


def record_launches(function, device):
    """In place of `make_graphed`'s capture. Launches are recorded with their arguments, not run."""
    from moe_plugin.backends.cuda.launch import CudaKernels
    from moe_plugin.backends.triton.dispatch import Dispatch

    launches = []

    def recorder(launch):
        return lambda *args: launches.append((launch, args))

    with (
        mock.patch.object(CudaKernels, "_launch", recorder(CudaKernels._launch)),
        mock.patch.object(Dispatch, "launch", recorder(Dispatch.launch)),
    ):
        outputs = function()

    def replay():
        for launch, args in launches:
            launch(*args)

    return replay, outputs


@contextlib.contextmanager
def megatron_on_emulated_graphs():
    """Also without the memory pools and the GPU's generators, in Megatron and in TE."""
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import cuda_graphs
    from transformer_engine.pytorch import graph

    def idle(*names):
        return {name: lambda *_, **__: None for name in names}

    def same(tensor, *_, **__):
        return tensor

    pools = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")
    absent = ("graph_pool_handle", "set_stream", "empty_cache", "set_rng_state")
    with (
        emulated_graphs(),
        mock.patch.multiple(torch._C, create=True, **idle(*pools)),
        mock.patch.multiple(torch.cuda, **idle(*absent)),
        mock.patch.object(torch.cuda, "default_stream", return_value=torch.cuda.current_stream()),
        mock.patch.object(torch.cuda, "memory_stats", return_value=collections.defaultdict(int)),
        mock.patch.multiple(graph, make_weak_ref=same, graph_safe_rng_available=bool),
        mock.patch.multiple(cuda_graphs, make_weak_ref=same, get_all_rng_states=dict),
        mock.patch.object(cuda_graphs, "get_cuda_rng_tracker", mock.MagicMock()),
        mock.patch.object(random, "cudagraph_needs_generator_registration", return_value=True),
    ):
        yield
