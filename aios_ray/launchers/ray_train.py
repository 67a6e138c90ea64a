"""One attempt on Ray Train: it places the workers, runs them and reports how they ended."""

import os
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from aios_ray import folders
from aios_ray.errors import AiosError
from aios_ray.launchers.capacity import Demand, draining_nodes
from aios_ray.launchers.local_worker import import_training
from aios_ray.runs.memory.fit import out_of_host_memory, out_of_memory
from aios_ray.runs.worker_spec import Interruption, WorkerSpec

_DRAIN_POLL_SECONDS = 2.0
_THREADS_BESIDE_A_GPU = 4


class _OwnProcessGroup(Backend):
    """Workers make their process group themselves, so that neither driver nor controller imports torch."""

    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


@dataclass
class _OwnProcessGroupConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnProcessGroup


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _Trainer(DataParallelTrainer):
    """Workers read shards themselves. Ray Data's actors would only add seconds to every start."""

    def _create_default_callbacks(self) -> list[Any]:
        usual = super()._create_default_callbacks()
        return [_NoDatasets() if isinstance(callback, DatasetsCallback) else callback for callback in usual]


def run_attempt(worker_spec: WorkerSpec, demand: Demand, workers: int) -> None:
    """Return when the workers do. Ray Train retries nothing: it cannot tell which failures are worth it."""
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # `_DrainWatch` does its work.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")  # How soon an end is noticed.
    with tempfile.TemporaryDirectory(dir=folders.scratch("train"), ignore_cleanup_errors=True) as unused:
        trainer = _Trainer(
            partial(_worker, worker_spec, demand),
            backend_config=_OwnProcessGroupConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=demand.gpu, resources_per_worker={"CPU": 0, **demand.bundle}
            ),
            run_config=ray.train.RunConfig(
                name=f"aios-{worker_spec.attempt}",
                storage_path=unused,
                failure_config=FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        # On the main thread, `fit` would take over Ctrl-C, and abort without saving.
        ended: Future[object] = Future()
        threading.Thread(target=_fit, args=(trainer, ended), name="fit", daemon=True).start()
        if error := ended.exception():
            raise _cause(error, worker_spec, demand.gpu) from error


def _fit(trainer: DataParallelTrainer, ended: Future[object]) -> None:
    try:
        ended.set_result(trainer.fit())
    except BaseException as error:
        ended.set_exception(error)


def _cause(error: BaseException, worker_spec: WorkerSpec, on_gpus: bool) -> AiosError:
    """When one worker fails, the others follow. The failure that no restart cures is the cause."""
    failures = getattr(error, "worker_failures", {}).values()
    for failure in failures:
        failure = getattr(failure, "health_check_failure", failure)
        if isinstance(failure, ray.exceptions.OutOfMemoryError):
            return out_of_host_memory() if on_gpus else out_of_memory(worker_spec.job)
        if isinstance(failure, ImportError):
            return AiosError(f"A training worker cannot start: {failure}. Install aios-ray on every node.")
        if isinstance(failure, AiosError) and not isinstance(failure, Interruption):
            return failure
    if not failures:
        reason = str(getattr(error, "controller_failure", error)).strip().partition("\n")[0].rstrip(".")
        return Interruption(f"The workers did not start: {reason}.")
    told = (failure for failure in failures if isinstance(failure, Interruption))
    timed_out = " or when NCCL times out (train.hang_timeout_minutes)" if on_gpus else ""
    return next(told, Interruption(f"A worker died, as for lack of memory{timed_out}, or its node was lost."))


def _worker(worker_spec: WorkerSpec, demand: Demand) -> None:
    worker_spec.check_storage()  # First, since importing torch takes seconds.
    import_training()

    from aios_ray.training.failures import explained
    from aios_ray.training.parallel.context import device_for, join, rendezvous, use_threads
    from aios_ray.training.worker import work

    context, seconds = ray.train.get_context(), 60 * worker_spec.job.train.hang_timeout_minutes
    rank, size = context.get_world_rank(), context.get_world_size()
    with explained(worker_spec.job):
        use_threads(max(int(demand.cpus), _THREADS_BESIDE_A_GPU if demand.gpu else 1))
        device = device_for("cuda", _gpu_index()) if demand.gpu else device_for("cpu", 0)
        store = rendezvous(rank, size, ray.util.get_node_ip_address(), broadcast_from_rank_zero, seconds)
        group = join(device, seconds, store, rank, size)
    work(worker_spec, group, _DrainWatch())


def _gpu_index() -> int:
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))


class _DrainWatch:
    """Whether this node is about to be preempted. Ray Train's own way to ask is a barrier."""

    def __init__(self) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._next_look = 0.0

    def __call__(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _DRAIN_POLL_SECONDS
        return self._node in draining_nodes()
