"""A stand-in for a CUDA GPU: real values in host memory, which count as being on a device.

Within `StandIn()`, torch says that CUDA is there, and each storage is marked with where it would be. As on a GPU, an
operator fails on a mix of host and device tensors, and the device has a generator of its own. It counts the times
that the host would wait for the device and the bytes on the device, and records the collectives.

It cannot show what only hardware does: CUDA's kernels, streams that race, the allocator's gaps, or NCCL itself.
"""

import os
import sys
import threading
import time
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, partialmethod
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.nn.attention import varlen
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from collective_order import Recorder
from cuda_rms_norm import fused_rms_norm
from kernel_cases import small_trials
from sennit.kernels.selection import child, choice, worker
from sennit.kernels.selection.trial import Verdict

HOST, DEVICE = "host", "device"
EITHER = "either"
"""Made from nothing inside one of torch's C++ functions, which would have given it the device of its other tensors."""
FACTORIES = "empty zeros ones full arange linspace logspace eye rand randn randint randperm empty_strided scalar_tensor"
LIKES = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
NEWS = "new_empty new_zeros new_ones new_full new_empty_strided"
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPIES = {"copy_", "_foreach_copy_"}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LARGEST_TO_SPOIL = 2**18
"""A count of costs gives larger tensors no memory."""
NOT_CALLERS = (__file__, str(Path(torch.__file__).parent))


class DeviceMix(RuntimeError):
    """What a GPU would have refused."""


class StandIn(TorchDispatchMode):
    """Enter it on each rank, before the engine is made."""

    def __init__(self, capability=(9, 0), memory=80 * 2**30, trials=False):
        """With `trials`, kernels are tried in a child process with a stand-in of its own. Otherwise none is tried."""
        super().__init__()
        self.capability, self.memory, self.trials = capability, memory, trials
        self.device = torch.device("cuda", dist.get_rank() if dist.is_initialized() else 0)
        self.waits = []
        """Each time that the host would have waited for the device: why, and in which line."""
        self.launches = set()
        """The names of the Triton kernels that have run, in the interpreter."""
        self.bytes = self.peak_bytes = 0
        self.collectives = Recorder()
        self._random_state = torch.Generator().manual_seed(0).get_state()
        self._now = threading.local()

    def __enter__(self):
        _device_constructors()  # `with torch.device(...)` must know torch's own functions, and not our wrappers.
        self._patches = ExitStack()
        for owner, name, value in (*self._tensor_patches(), *self._cuda_patches(), *self._library_patches()):
            self._patches.enter_context(mock.patch.object(owner, name, value))
        self._patches.enter_context(self.collectives.watching())
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def reset(self):
        """Starts the counts afresh."""
        self.waits, self.peak_bytes = [], self.bytes

    # Where a tensor is.

    def place(self, tensor):
        storage = _storage(tensor)
        return HOST if storage is None else getattr(storage, "place", HOST)

    def _is_on_device(self, tensor):
        place = self.place(tensor)
        return place == DEVICE or (place == EITHER and torch._C._current_graph_task_id() >= 0)

    def _mark(self, tensor, place):
        if (storage := _storage(tensor)) is not None and getattr(storage, "place", None) != place:
            storage.place = place
            # Lazy logits and their like have a size, but no memory.
            if place == DEVICE and type(tensor) in (Tensor, torch.nn.Parameter):
                storage.counted = counted = [0]
                self._count(counted, storage.nbytes())
                weakref.finalize(storage, self._count, counted, 0)
        return tensor

    def _count(self, counted, size):
        self.bytes, counted[0] = self.bytes + size - counted[0], size
        self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _wait(self, why):
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(NOT_CALLERS):
            frame = frame.f_back
        self.waits.append(f"{why} in {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

    # Operators.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if _is_inferring_shapes():
            return operator(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in tensors):
            return NotImplemented  # A DTensor, say, comes back here with its plain parts.
        places = [self.place(tensor) for tensor in tensors]
        if operator.namespace in ("c10d", "_c10d_functional"):
            self._check_collective(operator, args, places)
        elif DEVICE in places:
            self._check_operator(operator, name, args, kwargs, tensors)
        place = getattr(self._now, "target", None) or next((p for p in (DEVICE, HOST) if p in places), EITHER)
        draws = place == DEVICE and torch.Tag.nondeterministic_seeded in operator.tags
        with self._device_generator() if draws else nullcontext():
            result = operator(*args, **kwargs)
        if DEVICE in places:
            _misbehave_as_cuda(name, args, kwargs, result)
        given = {id(_storage(tensor)) for tensor, its in zip(tensors, places, strict=True) if its != EITHER}
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and id(_storage(output)) not in given:
                self._mark(output, place)
        return result

    def _check_operator(self, operator, name, args, kwargs, tensors):
        # CUDA takes a host tensor of no dimensions as a number.
        strays = [tensor for tensor in tensors if self.place(tensor) == HOST and tensor.ndim and not tensor.is_meta]
        first = self.place(tensors[0])
        if name in COPIES:
            # gloo ends a reduce-scatter with a copy from a buffer of its own, which no operator here has made.
            if torch._C._current_graph_task_id() >= 0 and not hasattr(_storage(tensors[-1]), "place"):
                return
            if (strays or first == HOST) and not kwargs.get("non_blocking", args[2:] == (True,)):
                self._wait("a blocking copy")
        elif name in INDEXING and first == DEVICE and all(any(s is index for index in args[1]) for s in strays):
            if strays or any(index is not None and index.dtype == torch.bool for index in args[1]):
                self._wait("an index that is a mask or on the host")
        elif strays or (first == HOST and name.endswith("_")):
            shape = list((strays or tensors)[0].shape)
            raise DeviceMix(f"{operator} got tensors on {self.device}, and one of shape {shape} on the host.")
        elif READS_VALUES & set(operator.tags) and "output_size" not in kwargs:
            if not getattr(self._now, "is_cpu_check", False):
                self._wait(name)
        elif name == "_grouped_mm" and self.capability[0] not in (9, 10):
            self._wait("grouped_mm's loop")

    def _check_collective(self, operator, args, places):
        call = self.collectives.note(operator, args)
        if call is not None and (DEVICE if call.on_host else HOST) in places:
            kinds = ("device", "host") if call.on_host else ("host", "device")
            raise DeviceMix(f"{operator} got a {kinds[0]} tensor, in a group for {kinds[1]} tensors.")

    @contextmanager
    def _device_generator(self):
        with self._setting(target=None), torch._C._DisableTorchDispatch():
            of_host = torch.default_generator.get_state()
            torch.default_generator.set_state(self._random_state)
        try:
            yield
        finally:
            self._random_state = torch.default_generator.get_state()
            torch.default_generator.set_state(of_host)

    @contextmanager
    def _setting(self, **values):
        before = dict(vars(self._now))
        vars(self._now).update(values)
        try:
            yield
        finally:
            vars(self._now).clear()
            vars(self._now).update(before)

    # What Python sees. torch's C++ side is never told of a device, so these calls translate.

    def _tensor_patches(self):
        real = SimpleNamespace(**{name: getattr(Tensor, name) for name in ("to", "device", "tolist", "numpy")})
        resize = torch.UntypedStorage.resize_

        def device(tensor):
            return self.device if self._is_on_device(tensor) else _plainly(real.device.__get__, tensor)

        def to(tensor, *args, copy=False, **kwargs):
            if args and isinstance(args[0], Tensor):
                args = (args[0].device, args[0].dtype, *args[1:])
            target, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
            keywords = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
            place = _place_of(target)
            if place is None or (place == DEVICE) == self._is_on_device(tensor):
                return real.to(tensor, device=None if place else target, copy=copy, **keywords)
            if not non_blocking:
                self._wait(f"a blocking copy to the {place}")
            with self._setting(target=place):
                return self._mark(real.to(tensor, device="cpu", copy=True, **keywords), place)

        def making(make, default, from_values=False):
            def made(*args, device=None, pin_memory=False, **kwargs):
                place = default(args) if device is None else _place_of(device)
                if make.__name__ == "as_tensor" and isinstance(args[0], Tensor):
                    return to(args[0], device=device, **kwargs)
                if from_values and place == DEVICE:
                    self._wait("a tensor made from Python's values")
                with self._setting(target=place):
                    result = make(*args, device="cpu" if device is not None and place else device, **kwargs)
                return self._mark(result, place) if place and "out" not in kwargs else result

            return made

        def like_first(args):
            return DEVICE if self._is_on_device(args[0]) else HOST

        def tolist(tensor):
            if self._is_on_device(tensor):
                self._wait("tolist")
            with self._setting(is_cpu_check=True):
                return real.tolist(tensor)

        def numpy(tensor, force=False):
            if self._is_on_device(tensor) and not force:
                raise DeviceMix(f"A tensor on {self.device} cannot become a NumPy array.")
            return real.numpy(tensor, force=force)

        def wrapper(*args, make=Tensor._make_wrapper_subclass, device=None, **kwargs):
            place = _place_of(device)
            result = make(*args, device="cpu" if place else device, **kwargs)
            return result if hasattr(result, "__tensor_flatten__") else self._mark(result, place or HOST)

        def resized(storage, size):
            if hasattr(storage, "counted"):
                self._count(storage.counted, size)
            with self._setting(target=HOST), torch._C._DisableTorchDispatch():
                return resize(storage, size)

        yield torch.UntypedStorage, "resize_", resized
        for name, value in {
            "device": property(device),
            "is_cuda": property(self._is_on_device),
            "is_cpu": property(lambda tensor: device(tensor).type == "cpu"),
            "get_device": lambda tensor: self.device.index if self._is_on_device(tensor) else -1,
            "to": to,
            "type_as": to,
            "cpu": lambda tensor: to(tensor, "cpu"),
            "cuda": lambda tensor, device=None, non_blocking=False: to(tensor, "cuda", non_blocking=non_blocking),
            "pin_memory": lambda tensor: tensor.clone(),
            "is_pinned": lambda tensor: True,
            "record_stream": lambda tensor, stream: None,
            "tolist": tolist,
            "numpy": numpy,
            "new_tensor": making(Tensor.new_tensor, like_first, from_values=True),
            "_make_wrapper_subclass": staticmethod(wrapper),
            **{name: making(getattr(Tensor, name), like_first) for name in NEWS.split()},
        }.items():
            yield Tensor, name, value
        for name in (*FACTORIES.split(), "tensor", "as_tensor"):
            yield torch, name, making(getattr(torch, name), lambda _: HOST, from_values=name in ("tensor", "as_tensor"))
        for name in LIKES.split():
            yield torch, name, making(getattr(torch, name), like_first)

    def _cuda_patches(self):
        wait = self._wait

        class Event:
            def __init__(self, *_, **__):
                self.time = None

            def record(self, stream=None):
                self.time = time.perf_counter()
                return self

            def wait(self, stream=None):
                pass

            def synchronize(self):
                wait("synchronize")

            def elapsed_time(self, end):
                return (end.time - self.time) * 1000

        class Stream:
            stream_id = device_index = device_type = 0

            def __init__(self, *_, **__):
                self.wait_stream = self.wait_event = lambda _: None

            def record_event(self, event=None):
                return (event or Event()).record()

            def synchronize(self):
                wait("synchronize")

        def seed(value):
            self._random_state = torch.Generator().manual_seed(value).get_state()

        def nothing(*_, **__):
            return nullcontext()

        stream, (major, minor) = Stream(), self.capability
        about = SimpleNamespace(name="the stand-in", total_memory=self.memory, major=major, minor=minor)
        about.memory_clock_rate, about.memory_bus_width, about.multi_processor_count = 2_619_000, 5120, 132
        answers = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "device_count": dist.get_world_size() if dist.is_initialized() else 1,
            "current_device": self.device.index,
            "current_stream": stream,
            "get_device_capability": self.capability,
            "get_device_properties": about,
            "get_device_name": about.name,
        }
        for name, value in {
            **{name: partial(lambda answer, *_, **__: answer, answer) for name, answer in answers.items()},
            # Dynamo refuses one object under several of torch's names.
            **{name: partial(nothing) for name in ("set_device", "device", "stream", "empty_cache")},
            "_initialized": True,
            "Event": Event,
            "Stream": Stream,
            "synchronize": lambda device=None: wait("synchronize"),
            "manual_seed": seed,
            "manual_seed_all": seed,
            "get_rng_state": lambda device=None: self._random_state,
            "set_rng_state": lambda state, device=None: setattr(self, "_random_state", state),
            "memory_allocated": lambda device=None: self.bytes,
            "max_memory_allocated": lambda device=None: self.peak_bytes,
            "reset_peak_memory_stats": lambda device=None: setattr(self, "peak_bytes", self.bytes),
        }.items():
            yield torch.cuda, name, value

    def _library_patches(self):
        group_tensors, one_hot = torch.optim.Optimizer._group_tensors_by_device_and_dtype, F.one_hot

        def grouped(*args, **kwargs):
            groups = group_tensors(*args, **kwargs).items()
            return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups}

        def unchecked_one_hot(tensor, num_classes=-1):
            # Only on the CPU does it read the values, to check their range.
            with self._setting(is_cpu_check=num_classes >= 0):
                return one_hot(tensor, num_classes)

        if hasattr(torch.optim.Optimizer, check := "_accelerator_graph_capture_health_check"):
            yield torch.optim.Optimizer, check, lambda _: None
        yield torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(grouped)

        def varlen_attn(query, key, value, bounds, key_bounds, longest, longest_key, *, scale, window_size, **gqa):
            assert query.is_cuda and bounds.is_cuda and bounds.dtype == torch.int32 and query.itemsize == 2
            assert gqa in ({}, {"enable_gqa": True}) and (gqa or query.shape[1:] == key.shape[1:])
            assert key.shape == value.shape and query.shape[-1] % 8 == 0 and window_size[1] == 0
            with self._setting(is_cpu_check=True):
                assert (longest, longest_key) == (int(bounds.diff().max()), int(key_bounds.diff().max()))
                places, key_places = (torch.arange(len(each), device=query.device) for each in (query, key))
                documents = torch.bucketize(places, bounds, right=True)
                key_documents = torch.bucketize(key_places, key_bounds, right=True)
                # As in flash attention, a document's last query belongs to its last key.
                places = places + (key_bounds - bounds)[documents]
            ages, oldest = places[:, None] - key_places, window_size[0] if window_size[0] >= 0 else len(key)
            sees = (documents[:, None] == key_documents) & (ages >= 0) & (ages <= oldest)
            self.varlen_calls += 1
            heads_first = (each.transpose(0, 1)[None] for each in (query, key, value))
            return F.scaled_dot_product_attention(*heads_first, sees, scale=scale, **gqa)[0].transpose(0, 1)

        self.varlen_calls = 0
        yield varlen, "varlen_attn", varlen_attn
        yield F, "rms_norm", partial(fused_rms_norm, F.rms_norm)
        if self.trials:
            yield child, "COMMAND", [sys.executable, __file__]
        else:
            yield choice, "run_trials", lambda jobs, *_: [(job, Verdict("not tried")) for job in jobs]
            yield choice, "read_verdict", lambda *_: None
            yield choice.Selection, "_show", lambda *_: None
        if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
            from triton.runtime.interpreter import GridExecutor

            yield GridExecutor, "__call__", partialmethod(_launch_in_interpreter, self, GridExecutor.__call__)
        yield F, "one_hot", unchecked_one_hot
        yield dist, "get_backend_config", lambda group=None: "cuda:nccl"


def _launch_in_interpreter(kernel, gpu, launch, *args, **kwargs):
    """The interpreter's own copies are no work of the program."""
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, Tensor) and gpu.place(tensor) == HOST:
            raise DeviceMix(f"{kernel.fn.__name__} got a tensor of shape {list(tensor.shape)} on the host.")
    gpu.launches.add(kernel.fn.__name__)
    with torch._C._DisableTorchDispatch():
        return launch(kernel, *args, **kwargs)


def _misbehave_as_cuda(name, args, kwargs, result):
    """Faults of CUDA's kernels that the CPU's do not have."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        if name in ("_foreach_copy_", "all_gather_copy_in"):
            # The multi-tensor copy goes through fp32, so every 16-bit NaN comes out as 0x7FFF.
            for target in args[0] if name == "_foreach_copy_" else result[:1]:
                may_spoil = target.dtype in (torch.bfloat16, torch.float16) and target.numel() < LARGEST_TO_SPOIL
                if may_spoil and (is_nan := target.isnan()).any():
                    target.view(torch.int16).masked_fill_(is_nan, 0x7FFF)
        elif name == "_grouped_mm" and args[1].ndim == 2 and result.numel() < LARGEST_TO_SPOIL:
            # An empty group's result may stay unwritten.
            ends = args[2] if args[2:] else kwargs["offs"]
            if (is_empty := torch.diff(ends, prepend=ends[:1] * 0) == 0).any():
                result[is_empty] = torch.nan


def _place_of(device):
    """None for the meta device, and for no device."""
    kind = "cuda" if isinstance(device, int) else device and torch.device(device).type
    return {"cuda": DEVICE, "cpu": HOST}.get(kind)


def _is_inferring_shapes():
    """DTensor runs each new operator on fake tensors first."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _plainly(function, tensor):
    with torch._C.DisableTorchFunction():
        return function(tensor)


def _storage(tensor):
    if isinstance(tensor, FakeTensor):
        return None
    while type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunction():
        return None if tensor.is_meta or not torch._C._has_storage(tensor) else tensor.untyped_storage()


if __name__ == "__main__":
    # A build for CUDA would make its generators on a real GPU.
    with StandIn(), small_trials(), mock.patch.object(torch.backends.cuda, "is_built", return_value=False):
        worker.main()
