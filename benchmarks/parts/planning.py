"""What it takes to plan a sharded save of Llama 2 70B with AdamW, on 64 ranks of torch's fake process group.

The tensors are on the meta device, and are made anew for each save, as a state_dict makes them. Times are processor
time. The peer is torch's default planner: one rank's own plan, and then the plan of all, which every rank waits for.
"""

import contextlib
import io
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from composer_ft.checkpoint import shard_writing
from parts.figures import show, verdict
from parts.forks import in_fork

RANKS, LAYERS, WIDTH, WORDS, INNER, KEYS = 64, 80, 8192, 32_000, 28_672, 1024
LAYER = {
    **dict.fromkeys(("q_proj", "o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("k_proj", "v_proj"), (KEYS, WIDTH)),
    **dict.fromkeys(("gate_proj", "up_proj"), (INNER, WIDTH)),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
    "down_proj": (WIDTH, INNER),
}
SHAPES = {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in LAYER.items()}
SHAPES |= {"embed_tokens": (WORDS, WIDTH), "norm": (WIDTH,), "lm_head": (WORDS, WIDTH)}


@contextlib.contextmanager
def as_rank(rank: int) -> Iterator[Callable[[], dict[str, Any]]]:
    """Gives a function that makes this rank's payload."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    mesh = init_device_mesh("cpu", (RANKS,))
    shards = {shape: torch.empty(shape[0] // RANKS, *shape[1:], device="meta") for shape in SHAPES.values()}

    def tensor(name: str) -> DTensor:
        return DTensor.from_local(shards[SHAPES[name]], mesh, [Shard(0)])

    def payload() -> dict[str, Any]:
        moments = {
            name: {"step": torch.ones(()), "exp_avg": tensor(name), "exp_avg_sq": tensor(name)} for name in SHAPES
        }
        state = {"model": {name: tensor(name) for name in SHAPES}, "optimizers": {"AdamW": {"state": moments}}}
        return {"state": state, "rng": []}

    yield payload
    torch.distributed.destroy_process_group()


def seconds_of(function: Callable[[], object]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def ours() -> tuple[list[float], list[float]]:
    """The times of each save's plan, and of its index."""
    planner = shard_writing.ShardPlanner()
    with as_rank(0) as payload:
        plans = [seconds_of(partial(planner.split, payload(), {})) for _ in range(8)]
        outline, _, items = planner.split(payload(), {})

    def written_by(rank: int) -> Iterator[shard_writing.Written]:
        for name, value, _, shape in items:
            offsets = (rank * len(value), *[0] * (value.ndim - 1))
            yield shard_writing.Written(name, offsets, shape, tuple(value.shape), value.dtype, 0, value.nbytes)

    def index(written: list[bytes]) -> None:
        shard_writing.Unsharded(outline).index(written).write(io.BytesIO())

    saves = ([pickle.dumps(list(written_by(rank))) for rank in range(RANKS)] for _ in range(4))
    return plans, [seconds_of(partial(index, written)) for written in saves]


def torchs() -> float:
    def plan_locally(rank: int, state: dict[str, Any]) -> None:
        planner.set_up_planner(state, is_coordinator=not rank)
        plans.insert(0, planner.create_local_plan())

    planner = dcp.DefaultSavePlanner()
    plans: list[dcp.SavePlan] = []
    for rank in reversed(range(RANKS)):
        with as_rank(rank) as payload:
            own = seconds_of(partial(plan_locally, rank, payload()))
    return own + seconds_of(lambda: planner.create_global_plan(plans))


def report() -> None:
    (first, *repeated), indexes = in_fork(ours)
    print(f"Planning a save of {len(SHAPES)} weights and their moments, on {RANKS} fake ranks")
    peer = show("torch's planner", [in_fork(torchs)])
    show("composer_ft, first save", [first])
    seconds = show("composer_ft, repeated save", repeated)
    show("rank 0's writing thread, first index", indexes[:1])
    show("rank 0's writing thread, repeated index", indexes[1:])
    verdict("on the training thread", f"{seconds:.3f} s, {seconds / peer:.4f}x", "at most 0.1 s", seconds <= 0.1)
