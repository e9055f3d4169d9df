"""Replacing functions of other libraries, whether those have been imported yet or not."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any, TypeAlias, TypeVar

from .._core import WeightpackError

# It takes a function, and returns the one to call in its place.
Wrap: TypeAlias = Callable[[Any], Any]
T = TypeVar("T")

_lock = threading.RLock()
# For each module that has not been imported yet: the names to replace in it, from each table in turn.
_waiting: dict[str, list[dict[str, Wrap]]] = {}


def install(table: dict[str, dict[str, Wrap]]) -> None:
    """`table` maps a module's name to the names in it, `function` or `Class.method`, and their wrappers."""
    replaced: list[tuple[Any, Any]] = []
    with _lock:
        imported = {name: sys.modules[name] for name in table if sys.modules.get(name) is not None}
        for name in table.keys() - imported.keys():
            _waiting.setdefault(name, []).append(table[name])
        if _waiting and _Watcher not in sys.meta_path:
            sys.meta_path.insert(0, _Watcher)
    for name in imported:
        # This waits for another thread that is still importing it.
        __import__(name)
        replaced += _replace(imported[name], table[name])
    rebind(replaced, list(sys.modules.values()))


def once(table: dict[str, dict[str, Wrap]]) -> Callable[[], None]:
    """A function that installs the table at its first call. Other threads' calls wait for that one."""
    lock, install_once = threading.Lock(), functools.cache(lambda: install(table))

    def wait_for_install() -> None:
        with lock:
            install_once()

    return wait_for_install


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Tells the hooks that run inside the block, in this thread, what they are part of."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _replace(module: ModuleType, names: dict[str, Wrap]) -> list[tuple[Any, Any]]:
    """Returns each old function with the new one."""
    replaced = []
    for path, wrap in names.items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        found = inspect.getattr_static(owner, name, None)
        if found is None:
            raise WeightpackError(_cannot_hook(module.__name__, path))
        is_decorated = isinstance(found, staticmethod | classmethod)
        old = found.__func__ if is_decorated else found
        new = wrap(old)
        if inspect.isfunction(new):
            functools.update_wrapper(new, old)
        setattr(owner, name, type(found)(new) if is_decorated else new)
        replaced.append((old, new))
        # A module may offer the methods of one instance as its functions.
        for key, value in list(vars(module).items()):
            if type(value) is MethodType and value.__func__ is old:
                setattr(module, key, MethodType(new, value.__self__))
                replaced.append((value, getattr(module, key)))
    return replaced


def _cannot_hook(module: str, path: str) -> str:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "")
    return f"weightpack cannot serve {library} {version}, which has no {module}.{path}"


def rebind(replaced: list[tuple[Any, Any]], modules: list[Any]) -> None:
    """Updates the copies that `from library import function` has made."""
    new_by_id = {id(old): new for old, new in replaced}
    if not new_by_id:
        return
    for module in modules:
        if not issubclass(type(module), ModuleType):
            continue
        # Ordinary access to an attribute would make a lazy module load.
        names = object.__getattribute__(module, "__dict__")
        if not new_by_id.keys().isdisjoint(map(id, list(names.values()))):
            for key, value in list(names.items()):
                if id(value) in new_by_id:
                    names[key] = new_by_id[id(value)]


class _Watcher:
    """An import finder that lets the others find a waiting module, and hooks it once its code has run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Watcher) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _HookingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _HookingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        earlier = set(sys.modules)
        self._loader.exec_module(module)
        # Only modules that it has imported in turn can have copied a name from it.
        later = [other for name, other in list(sys.modules.items()) if name not in earlier]
        for names in _waiting.get(self._spec.name, []):
            rebind(_replace(module, names), later)
        with _lock:
            _waiting.pop(self._spec.name, None)
