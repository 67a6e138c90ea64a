"""Worker processes that serve many tests, since importing torch costs more than a tiny training does."""

import ctypes
import multiprocessing
import os
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

from aios_ray.errors import AiosError
from aios_ray.launchers.local_worker import import_training
from aios_ray.runs.worker_spec import Interruption
from tests.support.launchers import drive_with

_SECONDS = 400


class Crew:
    def __init__(self, size, device="cpu"):
        context = multiprocessing.get_context("spawn")
        self.answers, addresses = context.Queue(), context.Queue()
        self.orders = [context.Queue() for _ in range(size)]
        self.processes = [
            context.Process(target=_serve, args=(rank, device, orders, self.answers, addresses), daemon=True)
            for rank, orders in enumerate(self.orders)
        ]
        for process in self.processes:
            process.start()
        self._addresses = addresses  # A queue must outlive the start of its processes.

    def call(self, workers, function, *arguments, seconds=120):
        """What `function(group, *arguments)` returns on each of `workers`, in a new process group."""
        for orders in self.orders[:workers]:
            orders.put((workers, seconds, function, arguments))
        answers = [answer for _, answer in sorted(self.answers.get(timeout=_SECONDS) for _ in range(workers))]
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        for error in sorted(
            errors, key=lambda error: (isinstance(error, Interruption), "hung" not in str(error))
        ):
            raise error
        return answers

    def train(self, job, *faults, restart=False):
        """The main job, with this crew in Ray's place. Each fault is a context that the workers enter."""
        workers, seconds = job.train.workers, min(120, 60 * job.train.hang_timeout_minutes)
        return drive_with(job, lambda spec: self.call(workers, _work, spec, faults, seconds=seconds), restart)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, device, orders, answers, addresses):
    import_training()
    import torch.distributed as dist

    from aios_ray.training.parallel import context as groups

    groups.use_threads(1)
    while True:
        size, seconds, function, arguments = orders.get()

        def from_first(address, size=size):
            for _ in range(size - 1 if rank == 0 else 0):
                addresses.put(address)
            return address if rank == 0 else addresses.get()

        try:
            store = groups.rendezvous(rank, size, "127.0.0.1", from_first, 120)
            answer = function(
                groups.join(groups.device_for(device, rank), seconds, store, rank, size), *arguments
            )
        except AiosError as error:
            answer = error
        except Exception:
            import traceback

            answer = RuntimeError(traceback.format_exc())
        if dist.is_initialized():
            dist.destroy_process_group()
        answers.put((rank, answer))


def _work(group, worker_spec, faults):
    from aios_ray.training.worker import work

    with ExitStack() as stack:
        stops = [stack.enter_context(fault(group)) for fault in faults]
        work(worker_spec, group, lambda: any(stop() for stop in stops if stop))


@contextmanager
def before_step(action):
    from aios_ray.training.trainer import Trainer

    take_step = Trainer.step

    def acting(trainer, batch, step, *others):
        action(trainer, step)
        return take_step(trainer, batch, step, *others)

    with mock.patch.object(Trainer, "step", acting):
        yield


@contextmanager
def stop_after(last, group):
    """Only the last worker is told to stop."""
    steps = []
    with before_step(lambda _, step: steps.append(step)):
        yield lambda: steps[-1] == last and group.rank == group.size - 1


@contextmanager
def crash_at(fatal, group):
    """Nothing is saved on the way out, but the checkpoints that were begun get finished."""
    from aios_ray.training.checkpoint import Saver

    save = Saver.save

    def crash(_trainer, step):
        if step == fatal:
            raise Interruption("crashed")

    with (
        before_step(crash),
        mock.patch.object(Saver, "save", lambda self, step: (save(self, step), self.wait())),
    ):
        yield


def spoil_at(fatal, group):
    def spoil(trainer, step):
        if step == fatal and group.rank == group.size - 1:
            from aios_ray.training.parallel.mesh import local

            trainer.model.drop_copies()
            local(trainer.model.weights["lm_head.weight"])[:] = float("inf")

    return before_step(spoil)


def hang_at(fatal, seconds, group):
    return before_step(lambda _, step: time.sleep(seconds * (step == fatal and group.rank == 1)))


def exhaust_memory(group):
    import torch

    return before_step(lambda *_: torch.empty(1 << 60, dtype=torch.uint8, device=group.device))


def have_a_bug(group):
    return before_step(lambda *_: [][0])


@contextmanager
def set_constants(constants, group):
    """Such as sizes that make a tiny model need several chunks or files."""
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch(name, value))
        yield


@contextmanager
def hold_uploads_until(release, group):
    """No checkpoint file reaches the storage before step `release` has begun."""
    import threading

    from aios_ray.storage import Directory

    released, put = threading.Event(), Directory.put

    def held(storage, key, data):
        assert "checkpoints/" not in key or released.wait(60), "training waited for the upload"
        put(storage, key, data)

    with (
        before_step(lambda _, step: step == release and released.set()),
        mock.patch.object(Directory, "put", held),
    ):
        yield


def memory_to_load_and_export(group, run, pin, train):
    """The most private memory that this worker added, while loading and while exporting."""
    import threading

    import psutil

    from aios_ray.cache.read.dataset import Dataset
    from aios_ray.storage import open_storage
    from aios_ray.training.model import export
    from aios_ray.training.model.loaded_model import LoadedModel
    from aios_ray.training.parallel.mesh import Mesh, whole
    from aios_ray.training.parallel.parallelize import parallelize

    def private():
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    def peak_of(action):
        ctypes.CDLL(None).malloc_trim(0)  # Or what earlier tests have freed would be used unseen.
        samples, done = [private()], threading.Event()

        def sample():
            while not done.wait(0.002):
                samples.append(private())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            result = action()
        finally:
            done.set()
            sampler.join()
        return result, max(*samples, private()) - samples[0]

    def load():
        subject = LoadedModel.open(run, pin, Dataset.open(run.storage, pin.dataset_key), False)
        return subject, parallelize(subject.model, Mesh.of(group, train), train)

    (subject, _), loading = peak_of(load)
    target = open_storage(run.url("measured")) if group.rank == 0 else None
    with mock.patch.object(export, "SHARD_BYTES", 16 << 20):
        _, exporting = peak_of(lambda: export.export(subject, whole, 1, "fp32", target))
    return loading, exporting


@contextmanager
def trace_only(group):
    """Compile without generating C++, which would take a minute."""
    import torch
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield
    assert counters["stats"]["unique_graphs"], "nothing was compiled"


def set_environment(group, variables):
    os.environ.update(variables)
