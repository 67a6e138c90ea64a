"""What workers run to save and load a made-up state on a mesh: None for plain tensors, or a mesh's shape."""

from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from aios_ray.runs import checkpoints
from aios_ray.training.checkpoint import CheckpointSaver, files, resume

FILE_BYTES = 2048


def whole_state(seed):
    """With uneven slices, empty ones, a tensor of several files, a row larger than a file, and odd types."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "weight/uneven": drawn(7, 3),
        "weight/odd_bytes": (drawn(5, 3) * 50).to(torch.int8),
        "weight/one_row": drawn(1, 5),
        "weight/long": drawn(401, 8),
        "weight/half": drawn(9).bfloat16(),
        "weight/wide": drawn(3, 20, 30),
        "weight/none": drawn(0, 4),
        "weight/signs": torch.tensor([-0.0, 0.0, float("nan"), seed]),
        "weight/plain_scalar": drawn(),
        "weight/plain_transposed": drawn(4, 6).T,
    }


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def placed(dist_context, state, shape):
    if shape is None:
        return state
    # Ranks run down the columns, so a worker's shard is not the one that its rank suggests.
    mesh = DeviceMesh("cpu", torch.arange(dist_context.world_size).reshape(shape[::-1]).t())
    placements = [Replicate(), Shard(0)][-len(shape) :]
    return {
        name: tensor if "plain" in name else distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        for name, tensor in state.items()
    }


def save(dist_context, worker_spec, shape, steps):
    """The state of each step is the one with that seed."""
    state = placed(dist_context, whole_state(0), shape)
    with mock.patch.object(files, "FILE_BYTES", FILE_BYTES):
        saver = CheckpointSaver(worker_spec, dist_context, state, "fp32", lambda: None)
    for step in steps:
        for name, tensor in placed(dist_context, whole_state(step), shape).items():
            held(state[name]).copy_(held(tensor))
        saver.save(step)
    saver.wait()


def held(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load_step(dist_context, run, shape, expected_step):
    """The step, the tensors whose bits are not the expected step's, and the files that this worker read."""
    expected = whole_state(expected_step)
    state = placed(
        dist_context, {name: torch.full_like(tensor, 9) for name, tensor in expected.items()}, shape
    )
    with mock.patch.object(checkpoints, "read_file", wraps=checkpoints.read_file) as reading:
        step = resume(run, dist_context, state, print)
    wanted = placed(dist_context, expected, shape)
    wrong = [name for name in state if bits(held(state[name])) != bits(held(wanted[name]))]
    return step, wrong, [call.args[2].name for call in reading.call_args_list]


def save_by_columns(dist_context, worker_spec):
    tensor = distribute_tensor(
        torch.ones(4, 4), DeviceMesh("cpu", range(dist_context.world_size)), [Shard(1)]
    )
    CheckpointSaver(worker_spec, dist_context, {"weight/w": tensor}, "fp32", lambda: None)
