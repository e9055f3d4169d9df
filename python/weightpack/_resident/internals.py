"""Every private name of PyTorch that resident models use. Look here first when a new version breaks them.

The two tensor subclasses also define what PyTorch asks of one, such as `__torch_dispatch__`, and override
`_typed_storage` and `_stable_hash_for_caching`.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, _are_functorch_transforms_active, _get_tracing_state
from torch.autograd import forward_ad
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import _disable_current_modes

from .refusals import refuse_memory

# A module's own tensors by name. Writing to these runs no hook.
parameters_of: Callable[[Module], dict[str, Parameter | None]] = attrgetter("_parameters")
buffers_of: Callable[[Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")

# The attribute by which a tensor subclass counts as a parameter.
PARAMETER_MARK = "_is_param"
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
make_data_ptr_raise = torch._C._set_throw_on_mutable_data_ptr


# How often work on a compressed weight has been queued while a CUDA graph was being captured.
captures = 0


def current_stream(device: torch.device) -> int:
    """The stream's handle, at a tenth of the cost of `torch.cuda.current_stream`."""
    global captures
    handle = torch._C._cuda_getCurrentRawStream(device.index)
    # The default stream cannot be captured.
    if handle and torch._C._cuda_isCurrentStreamCapturing():
        captures += 1
    return handle


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, whatever a subclass has made of that."""
    torch._C.TensorBase.data.__set__(tensor, data)  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place, except one through `data` or to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def grouped_mm(input: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(input, stack, ends)


def is_recording() -> bool:
    """Whether autograd, a tracer or a function transform needs to see each operation."""
    return bool(
        torch.is_grad_enabled()
        or count_dispatch_modes()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def without_dispatch_modes() -> Any:
    return _disable_current_modes() if count_dispatch_modes() else nullcontext()


class Traits(NamedTuple):
    """What an operator's schema and kernels say of it."""

    name: str
    # Whether it is made of other operators, and has no kernel of its own.
    is_composite: bool
    # The position and name of each argument that it writes.
    written: list[tuple[int, str]]


@functools.cache
def traits_of(operator: Any) -> Traits:
    name = operator.name()
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    is_composite = (
        torch._C._dispatch_has_kernel(name)
        and has(DispatchKey.CompositeImplicitAutograd)
        and not (has(DispatchKey.CPU) or has(DispatchKey.CUDA))
    )
    arguments = enumerate(operator._schema.arguments)
    written = [(n, arg.name) for n, arg in arguments if arg.alias_info and arg.alias_info.is_write]
    return Traits(name, is_composite, written)


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    found: list[Any] = []
    for position, keyword in traits_of(operator).written:
        target = args[position] if position < len(args) else kwargs.get(keyword)
        found += target if isinstance(target, list | tuple) else [target]
    return found


def map_arguments(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Changes the tensors among an operator's arguments or results, several times faster than `tree_map`."""
    if type(value) in (tuple, list):
        return type(value)([map_arguments(kind, change, item) for item in value])
    return change(value) if isinstance(value, kind) else value


def decompose(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator's parts, which see views as they would have under autograd."""
    with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, operator.is_view):
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# A second registration would fail, and transformers loads weights on several threads.
_REGISTERING = threading.Lock()
_LIBRARIES: list[torch.library.Library] = []


def watch_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """From now on, calls `check(tensor, data)` before `tensor.data = data` if either has a
    `__torch_dispatch__`.

    That assignment never reaches the subclass, and the only question that PyTorch asks first is this
    operator. Ordinary tensors lack the dispatch key that is used here, and so do not come this way. Only
    the first call has any effect.
    """
    usual = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        return usual._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, data)

    with _REGISTERING:
        if not _LIBRARIES:
            library = torch.library.Library("aten", "IMPL")
            library.impl("_has_compatible_shallow_copy_type", checked, "PythonTLSSnapshot")
            _LIBRARIES.append(library)


Convert = Callable[[torch.Tensor], torch.Tensor]
_usual_apply: Any = None


def watch_conversions(convert: Callable[[Module, Convert, bool], None]) -> None:
    """From now on, `to`, `cuda`, `half` and the like of any module call `convert(module, change, recurse)`.
    Only the first call has any effect."""
    global _usual_apply

    def _apply(module: Module, fn: Convert, recurse: bool = True) -> Module:
        convert(module, fn, recurse)
        return module

    with _REGISTERING:
        if _usual_apply is None:
            _usual_apply = Module._apply
            Module._apply = _apply  # type: ignore[method-assign]


def convert_as_usual(module: Module, change: Convert, recurse: bool, passed_over: list[str]) -> None:
    """What PyTorch would do, but not to these parameters of the module's own. They stay in it throughout,
    since another thread may be running it."""
    if not passed_over:
        _usual_apply(module, change, recurse)
        return
    others = {name: weight for name, weight in parameters_of(module).items() if name not in passed_over}
    stand_in = Module()
    vars(stand_in).update(vars(module), _parameters=others)
    _usual_apply(stand_in, change, recurse)
    parameters_of(module).update(others)


def add_state_dict_hook(module: Module, hook: Callable[..., None]) -> None:
    if hook not in module._state_dict_hooks.values():
        module._register_state_dict_hook(hook)


def add_input_hook(module: Module, hook: Callable[..., Any]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def add_load_state_dict_hook(module: Module, hook: Callable[..., None]) -> None:
    """The hook runs before the module or any of its children is loaded."""
    if hook not in (getattr(known, "hook", known) for known in module._load_state_dict_pre_hooks.values()):
        module._register_load_state_dict_pre_hook(hook, with_module=True)


class ClosedStorage:
    """As much of a storage as compilers use: its identity and size. PyTorch's own would follow its null
    pointer, so this is no subclass of that, and nothing that needs a storage takes it."""

    def __init__(self, storage: torch.UntypedStorage, size: int, weight_name: str | None) -> None:
        self._size = size
        self.weight_name = weight_name
        self._cdata = storage._cdata
        self._weak_ref = storage._weak_ref
        self.device = storage.device

    def nbytes(self) -> int:
        return self._size

    def _fix_weakref(self) -> None:
        """PyTorch calls this on whatever it takes from a weak reference."""

    size = __len__ = nbytes
    __getitem__ = __setitem__ = __iter__ = __reduce_ex__ = refuse_memory

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(torch.UntypedStorage, name, None)):
            raise AttributeError(name)
        return functools.partial(refuse_memory, self)
