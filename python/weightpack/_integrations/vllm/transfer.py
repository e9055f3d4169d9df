"""The weight-transfer engine `weightpack`, through which a vLLM worker subscribes to a place.

A thread makes the newest version ready while the worker serves, and `update_weights` applies it. The first
version goes through vLLM's own reload. If the model then turns out to hold its weights as they were
published, later ones are patches.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.logger import init_logger
from vllm.lora.layers import BaseLayerWithLoRA

from ..._core import WeightpackError, bad_argument
from .. import hooks
from ..checkpoints.bases import fixed
from ..sync.following import Cancelled, Change, Follower
from ..sync.layout import Layout
from ..sync.log import Log
from ..sync.patching import Patching
from ..sync.placement import Placement, Slot
from ..sync.ranks import Ranks
from .failed_reloads import reloading, watch_reloads
from .load_trace import Untraceable, trace_load
from .reloading import Reloading

T = TypeVar("T")
# vLLM shows only the loggers under its own name.
_LOG = init_logger("vllm.weightpack")
_LONGEST_RETRY = 10.0


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    place: str
    poll_seconds: float = 0.2


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    # The default is the newest.
    version: int | None = None


class WeightpackTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._follower: Follower | None = None
        # Whoever uses the follower, or the model's weights, holds this.
        self._lock = threading.Lock()
        self._interrupted, self._stopped = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_asleep = False
        self._error: str | None = None
        # Where the model keeps the tensors of the version that it holds, if it can be patched.
        self._placement: Placement | None = None
        _extend_worker()
        watch_reloads()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if not isinstance(init_info.place, str) or not init_info.poll_seconds > 0:
            raise bad_argument(None, None, "place must be a string, and poll_seconds above 0")
        if self.vllm_config.lora_config and not hasattr(BaseLayerWithLoRA, "load_weights"):
            raise bad_argument(None, None, "with --enable-lora, this version of vLLM cannot reload weights")
        self.shutdown()
        self._follower = Follower(Log(fixed(init_info.place)))
        self._stopped.clear()
        arguments = self._follower, init_info.poll_seconds
        self._thread = threading.Thread(target=self._poll, args=arguments, name="weightpack", daemon=True)
        self._thread.start()

    def shutdown(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()
        self._thread = self._follower = self._placement = self._error = None

    def versions(self) -> dict[str, Any]:
        """The version that the model holds, the one that is ready, and why the newest is not."""
        held, ready = (self._follower.held, self._follower.ready) if self._follower else (None, None)
        return {
            "held": held and held.record.version,
            "ready": ready and ready.result.record.version,
            "in_place": self._placement is not None,
            "error": self._error,
        }

    def _poll(self, follower: Follower, seconds: float) -> None:
        with ExitStack() as stack, torch.no_grad():
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(self.device)))
            delay = 0.0
            while not self._stopped.wait(delay):
                try:
                    self._fetch_newest(follower)
                except Exception as failure:
                    if (error := f"{type(failure).__name__}: {failure}") != self._error:
                        _LOG.warning("weightpack: the newest version cannot be fetched: %s", error)
                    self._error = error
                    _free_scratch()
                    delay = max(seconds, min(2 * delay, _LONGEST_RETRY))
                else:
                    self._error, delay = None, seconds

    def _fetch_newest(self, follower: Follower) -> None:
        # A slow store must not hold up an update that is ready, so the look for news takes no lock.
        newest = follower.newest()
        with self._lock, suppress(Cancelled):
            if newest is not None and not self._is_asleep and follower.is_news(newest):
                follower.fetch(self._change_for, None, self._should_stop, _free_scratch)

    def _should_stop(self) -> bool:
        return self._interrupted.is_set() or self._stopped.is_set()

    def _change_for(self, layout: Layout) -> Change:
        if self._placement is not None and self._placement.layout == layout and self._follower is not None:
            return Patching(self._placement, self._follower.log.name)
        return Reloading(self.model, self.model_config, self.device, layout)

    @contextmanager
    def _alone(self, interrupts: bool) -> Iterator[None]:
        """The thread does nothing during the block. It first finishes what it is doing, or drops it."""
        if interrupts:
            self._interrupted.set()
        with self._lock:
            self._interrupted.clear()
            yield

    def start_weight_update(self) -> None:
        """There is nothing to do: `receive_weights` applies a whole version, or none of it."""

    def finish_weight_update(self) -> None:
        """There is nothing to do here either."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if (follower := self._follower) is None:
            raise bad_argument(
                None, None, "there is no place to update from; call init_weight_transfer_engine"
            )
        if self._is_asleep:
            raise bad_argument(follower.log.name, None, "the model is asleep; wake its weights first")
        version = update_info.version
        if version is None:
            version = max(self._on_all_workers(lambda: _newest_version(follower)))
        slots: dict[str, list[Slot]] = {}
        with self._alone(interrupts=self.versions()["ready"] == version), torch.no_grad():
            if len(set(self._on_all_workers(lambda: self._make_ready(follower, version, slots)))) > 1:
                raise WeightpackError._about(follower.log.name, None, f"workers differ on version {version}")
            if follower.ready is None:
                return
            is_reload = isinstance(follower.ready.change, Reloading)
            placement, self._placement = None if is_reload else self._placement, None
            with (
                set_current_vllm_config(self.vllm_config)
                if is_reload
                else reloading(is_whole=False, has_begun=True)
            ):
                follower.apply()
            self._placement = self._confirmed(follower, slots) if slots else placement
            if is_reload:
                _free_scratch()

    def _make_ready(self, follower: Follower, version: int, slots: dict[str, list[Slot]]) -> str:
        """Returns the version's id. Before a reload it fills in `slots`, if the load can be traced."""
        if self.versions()["ready"] != version:
            follower.fetch(self._change_for, version)
        ready = follower.ready
        result = follower.held if ready is None else ready.result
        assert result is not None
        if ready is not None and isinstance(ready.change, Reloading):
            try:
                if self.parallel_config.enable_eplb or self.vllm_config.lora_config:
                    raise Untraceable("its experts move, or its layers are wrapped for LoRA")
                slots |= trace_load(self.model, result.layout, follower.log.name)
            except Untraceable as cause:
                _LOG.warning_once(
                    "weightpack: each update will reload the whole model, since %s.", str(cause)
                )
        return result.record.id

    def _confirmed(self, follower: Follower, slots: dict[str, list[Slot]]) -> Placement | None:
        """The placement, if the model now has each value where the trace says."""
        held = follower.held
        assert held is not None
        placement, batches = Placement(held.layout, slots), held.layout.batches
        patching = Patching(placement, follower.log.name)
        mirror = {number: kept for number, kept in held.mirror.items() if placement.wants(batches[number])}
        if not all(patching.is_held(batches[n], kept.decode(self.device)) for n, kept in mirror.items()):
            _LOG.warning_once(
                "weightpack: each update will reload the whole model, since it reorders weights."
            )
            return None
        mirror = {number: kept for number, kept in mirror.items() if not placement.holds(batches[number])}
        follower.held = dataclasses.replace(held, mirror=mirror)
        return placement

    def _on_all_workers(self, work: Callable[[], T]) -> list[T]:
        """The workers that share a model take a version together or not at all."""
        place = self._follower.log.name if self._follower else ""
        tensor, pipeline = (
            Ranks(group.cpu_group if group.world_size > 1 else None, place)
            for group in (get_tp_group(), get_pp_group())
        )
        return [result for stage in pipeline.together(lambda: tensor.together(work)) for result in stage]

    @contextmanager
    def _weights_in_other_hands(self, are_lost: bool) -> Iterator[None]:
        with self._alone(interrupts=True):
            if self._follower is not None:
                self._follower.ready = None
                if are_lost:
                    self._follower.forget()
                    self._placement = None
            yield

    @staticmethod
    def trainer_send_weights(iterator: Iterator[tuple[str, torch.Tensor]], trainer_args: Any) -> None:
        """`trainer_args` is a dictionary whose `publisher` is a `weightpack.sync.Publisher`."""
        trainer_args["publisher"].publish(dict(iterator))


def _free_scratch() -> None:
    """PyTorch keeps freed memory for the stream that used it, and our thread and the model have one each."""
    torch.cuda.empty_cache()


def _newest_version(follower: Follower) -> int:
    record = follower.newest() or (follower.held.record if follower.held else None)
    if record is None:
        raise bad_argument(follower.log.name, None, "nothing has been published there")
    return record.version


def _engine_of(worker: Any) -> WeightpackTransferEngine | None:
    engine = getattr(worker, "weight_transfer_engine", None)
    return engine if isinstance(engine, WeightpackTransferEngine) else None


@cache
def _extend_worker() -> None:
    """Our thread reads the weights, so it must know when their memory goes away or takes other values."""
    from vllm.v1.worker.gpu_worker import Worker

    def stopping_thread(real: Any) -> Any:
        def sleep(worker: Any, level: int = 1, *arguments: Any, **options: Any) -> Any:
            if engine := _engine_of(worker):
                with engine._weights_in_other_hands(are_lost=level != 1):
                    engine._is_asleep = True
            return real(worker, level, *arguments, **options)

        return sleep

    def starting_thread(real: Any) -> Any:
        def wake_up(worker: Any, tags: Any = None, *arguments: Any, **options: Any) -> Any:
            result = real(worker, tags, *arguments, **options)
            if (engine := _engine_of(worker)) and (not tags or "weights" in tags):
                engine._is_asleep = False
            return result

        return wake_up

    def forgetting_version(real: Any) -> Any:
        def replace_weights(worker: Any, *arguments: Any, **options: Any) -> Any:
            engine = _engine_of(worker)
            with engine._weights_in_other_hands(are_lost=True) if engine else ExitStack():
                return real(worker, *arguments, **options)

        return replace_weights

    def weightpack_versions(worker: Any) -> dict[str, Any] | None:
        return engine.versions() if (engine := _engine_of(worker)) else None

    wrappers = {"sleep": stopping_thread, "wake_up": starting_thread, "reload_weights": forgetting_version}
    if hasattr(Worker, "reset_weights"):
        wrappers["reset_weights"] = forgetting_version
    hooks.install({Worker.__module__: {f"Worker.{name}": wrap for name, wrap in wrappers.items()}})
    # This lets `collective_rpc` ask for them by name, which needs no pickled code.
    Worker.weightpack_versions = weightpack_versions
