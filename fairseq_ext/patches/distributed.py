"""Make fairseq run under torchrun, on CPUs and GPUs, and survive a restart of its workers."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.distributed import utils as distributed_utils
from omegaconf import DictConfig

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap

TORCHRUN_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"


@contextmanager
def join_torchrun(cfg: DictConfig) -> Iterator[None]:
    """Configure `cfg` for the process group that torchrun's environment describes, if any.

    fairseq reads that environment only if it sees several GPUs; otherwise each rank trains alone.
    """
    group = cfg.distributed_training
    is_configured = group.distributed_init_method is not None or cfg.common.tpu
    has_torchrun = all(name in os.environ for name in TORCHRUN_VARIABLES)
    if not is_configured and has_torchrun:
        group.distributed_world_size = int(os.environ["WORLD_SIZE"])
    elif not is_configured and group.distributed_world_size > 1 and not torch.cuda.is_available():
        raise UserError(
            "without GPUs, --distributed-world-size starts no processes: run "
            f"`torchrun --nproc-per-node {group.distributed_world_size} -m fairseq_cli.train`"
        )
    if is_configured or not has_torchrun or group.distributed_world_size == 1:
        yield
        return

    group.distributed_init_method = "env://"
    group.distributed_rank = int(os.environ["RANK"])
    group.distributed_no_spawn = True
    uses_cuda = torch.cuda.is_available() and not cfg.common.cpu
    if uses_cuda:
        group.device_id = _get_local_rank(group.distributed_rank)
    else:
        group.distributed_backend = "gloo"
        group.ddp_backend = "legacy_ddp"  # fairseq gives torch's DDP a GPU index on any device.
    init_process_group = partial(_init_with_key_prefix, dist.init_process_group)
    try:
        with mock.patch.object(dist, "init_process_group", init_process_group):
            yield
    finally:
        if dist.is_initialized() and not uses_cuda:  # After a failure, NCCL could block here.
            dist.destroy_process_group()
            vars(distributed_utils.get_global_group).clear()


def _get_local_rank(rank: int) -> int:
    gpu_count = torch.cuda.device_count()
    local_rank = int(os.environ.get("LOCAL_RANK", rank % gpu_count))
    if local_rank >= gpu_count:
        raise UserError(f"this machine has {gpu_count} GPUs: lower --nproc-per-node, or pass --cpu")
    return local_rank


def _init_with_key_prefix(
    original: Callable, init_method: str, rank: int, world_size: int, **kwargs: Any
) -> None:
    """Initialize the process group under a new key prefix.

    torchrun keeps one store across restarts, from which a worker would read stale peer addresses.
    """
    store, _, _ = next(dist.rendezvous(init_method, rank, world_size))
    store = dist.PrefixStore(negotiate_prefix(store, rank, world_size), store)
    original(store=store, rank=rank, world_size=world_size, **kwargs)


def negotiate_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """Return rank 0's random token on every rank, whatever keys dead workers left in `store`.

    torchrun's restart count cannot serve as the prefix, because it differs between machines.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"request/{rank}", token)
        prefix = store.get(f"response/{token}").decode()
        store.add(f"acknowledged/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    while store.add(f"acknowledged/{token}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("some of torchrun's workers did not start")
        for peer in range(1, world_size):
            peer_token = store.get(f"request/{peer}").decode()
            store.set(f"response/{peer_token}", token)
        time.sleep(0.05)
    return token


def broadcast_object(
    original: Callable, value: Any, source: int, group: dist.ProcessGroup, device: torch.device
) -> Any:
    """Broadcast through torch. fairseq's `torch.load` of the message rejects a checkpoint."""
    objects = [value]
    dist.broadcast_object_list(objects, src=source, group=group, device=device)
    return objects[0]


def gather_without_cuda(
    original: Callable, data: Any, group: dist.ProcessGroup | None = None, max_size: int = 16384
) -> list:
    """Gather `data` from all ranks over gloo. fairseq always allocates a CUDA buffer."""
    if dist.get_backend(group) != "gloo":
        return original(data, group, max_size)
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, utils.move_to_cpu(data), group=group)
    return gathered


def install_hooks() -> None:
    wrap(distributed_utils, "_broadcast_object_slow", broadcast_object)
    wrap(distributed_utils, "all_gather_list", gather_without_cuda)
