"""Telling the failures that a restart may cure from those that it cannot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import extract_tb

import torch
import torch.distributed as dist

from aios_ray.errors import AiosError
from aios_ray.job import Job
from aios_ray.pretrained import HubUnavailable
from aios_ray.runs.memory import fit
from aios_ray.runs.memory.tuning import CompileFailure
from aios_ray.runs.metrics import WorkerProgress
from aios_ray.runs.run import COMPILE_FAILURE
from aios_ray.runs.worker_spec import Interruption, WorkerSpec, is_transient
from aios_ray.storage import StorageError
from aios_ray.training.parallel.context import DistributedContext

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED", re.IGNORECASE
)
_OF_A_GPU = re.compile(r"cuda|cublas|cudnn|triton", re.IGNORECASE)
_COMPILER_FRAME = re.compile(r"torch[/\\]_(inductor|dynamo)[/\\]")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_NETWORK = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


class FailedInCompiledCode(AiosError):
    """A failure within the compiler or what it has made, which an uncompiled model may not have."""


@contextmanager
def explained(job: Job) -> Iterator[None]:
    """Whatever goes wrong inside leaves as an `AiosError`, and as an `Interruption` if worth a retry."""
    try:
        yield
    except StorageError as error:
        if not is_transient(error):
            raise
        raise Interruption(str(error)) from error
    except HubUnavailable as error:
        raise Interruption(str(error)) from error
    except AiosError:
        raise
    except Exception as error:
        text = str(error).strip().partition("\n")[0]
        # NCCL's first line is much the same whatever went wrong.
        cause = str(error).partition("Last error:")[2].strip().partition("\n")[0]
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text + cause):
            on_device = isinstance(error, torch.OutOfMemoryError) or _OF_A_GPU.search(text + cause)
            on_host = torch.cuda.is_initialized() and not on_device
            raise (fit.out_of_host_memory() if on_host else fit.out_of_memory(job)) from error
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _NETWORK.search(text)):
            if _TIMED_OUT.search(text):
                minutes = job.train.hang_timeout_minutes
                raise Interruption(
                    f"A worker hung: the others timed out after {minutes:g} minutes "
                    "(train.hang_timeout_minutes)."
                ) from error
            said = f" NCCL says: {cause.rstrip('.')}." if cause else ""
            raise Interruption(f"The workers lost their connection to each other.{said}") from error
        if isinstance(error, torch.AcceleratorError) and "device-side assert" not in text:
            raise Interruption(f"A GPU failed: {text}") from error
        in_compiled_code = any(_COMPILER_FRAME.search(f.filename) for f in extract_tb(error.__traceback__))
        raise (FailedInCompiledCode if in_compiled_code else AiosError)(
            f"Training failed in a way that a restart would repeat: {type(error).__name__}: {text}\n"
            "`aios --traceback train ...` shows where."
        ) from error


@contextmanager
def stepping_down(
    worker_spec: WorkerSpec, group: DistributedContext, progress: WorkerProgress
) -> Iterator[None]:
    """Around `explained`: turn a failure that a leaner path may avoid into a restart on that path.

    The failing worker stores that itself, since under torchrun no driver hears of it.
    """
    job, run = worker_spec.job, worker_spec.run
    try:
        yield
    except fit.OutOfMemory as error:
        if retry := fit.step_down(run, job, group.size, group.device.type == "cuda", progress):
            raise retry from error
        raise
    except FailedInCompiledCode as error:
        if not (progress.path and progress.path.compiled):
            raise
        reason = repr(error.__cause__)[:200]
        if job.train.on_fallback == "error":
            raise AiosError(f"Compiled code failed: {reason}. Set train.compile=false.") from error
        run.write(COMPILE_FAILURE, CompileFailure(str(torch.__version__), reason))
        raise Interruption(f"Compiled code failed, so the next attempt runs uncompiled: {reason}.") from error
