"""Telling the failures that a restart may cure from those that it cannot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from aios_ray.errors import AiosError
from aios_ray.job import Job
from aios_ray.pretrained import HubUnavailable
from aios_ray.runs.assignment import Interruption, may_pass
from aios_ray.runs.fit import out_of_memory
from aios_ray.storage import StorageError

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED", re.IGNORECASE
)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_NETWORK = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@contextmanager
def explained(job: Job) -> Iterator[None]:
    """Whatever goes wrong inside leaves as an `AiosError`, and as an `Interruption` if worth a retry."""
    try:
        yield
    except StorageError as error:
        if not may_pass(error):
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
            raise out_of_memory(job) from error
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
        raise AiosError(
            f"Training failed in a way that a restart would repeat: {type(error).__name__}: {text}\n"
            "`aios --traceback train ...` shows where."
        ) from error
