"""Send an unsharded checkpoint from rank 0 to the other ranks, so that it is read once and held in host memory once."""

from typing import Any

import torch

from composer_ft.checkpoint import skeleton
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.objects.tensors import is_plain, tensors_in
from composer_ft.torch_utils.distributed import TorchCoordinator

_SENDING = "Sending the checkpoint to all ranks"


def from_rank_zero(snapshot: Snapshot, coordinator: TorchCoordinator, fits_on_the_device: bool) -> Snapshot:
    """Give all ranks the payload of rank 0's ``snapshot``. All must call it.

    With ``fits_on_the_device``, the optimizer's state and the trained weights go straight there. Those weights take
    the room of the gradients, which do not exist before the first step.
    """
    contents: dict[int, torch.Tensor] = {}

    def describe() -> tuple[skeleton.Skeleton, list[tuple[int, int, bool]]]:
        bones, storages = skeleton.take_apart(snapshot.payload)
        contents.update({key: skeleton.bytes_in(storage) for key, storage in storages.items()})
        moved = _storages_for_the_device(snapshot) if fits_on_the_device else set()
        return bones, [(key, storage.nbytes(), key in moved) for key, storage in storages.items()]

    def allocate() -> None:
        device = coordinator.device
        for key, size, is_moved in places:
            if key not in contents:
                contents[key] = torch.empty(size, dtype=torch.uint8, device=device if is_moved else "cpu")

    bones, places = coordinator.broadcast(_SENDING, describe)
    coordinator.all_gather(_SENDING, allocate)  # First, so that no rank fails while the others wait for it.
    for key, *_ in places:
        coordinator.broadcast_bytes(contents[key])
    payload = coordinator.run_on_all(_SENDING, lambda: bones.filled(contents) if coordinator.rank else snapshot.payload)
    return Snapshot(payload, snapshot.resume, snapshot.rank_files)


def _storages_for_the_device(snapshot: Snapshot) -> set[int]:
    """Of the state that the optimizer had on a GPU, and of the weights that it is for."""
    exact = snapshot.resume.get("optimizer") or {}
    known = [saved["on_the_host"] for saved in exact.get("states", {}).values() if saved["on_the_host"] is not None]
    if not known:
        return set()
    on_the_host = set().union(*known)
    moved: list[Any] = []
    for optimizer in snapshot.state["optimizers"].values():
        for name, entry in optimizer["state"].items():
            if isinstance(entry, dict) and entry:
                moved += [part for key, part in entry.items() if key not in on_the_host]
                moved.append(snapshot.state["model"].get(name))
    return {id(tensor.untyped_storage()) for _, tensor in tensors_in(moved) if is_plain(tensor)}
