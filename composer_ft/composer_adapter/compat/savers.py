"""Work with Composer's own ``CheckpointSaver``: in its place, beside it, or by leaving the saving to it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import dist, ensure_tuple, format_name_with_dist, is_compressed_pt, is_tar
from composer.utils.checkpoint import get_save_filename

from composer_ft.attempts import record
from composer_ft.checkpoint import links
from composer_ft.composer_adapter.internals.algorithms import is_composers
from composer_ft.composer_adapter.run_name import stable_run_name
from composer_ft.storage.backend import Backend
from composer_ft.storage.registry import SCHEMES

_RUN_NAME = "{run_name}"


def savers_among(callbacks: Iterable[Callback]) -> list[CheckpointSaver]:
    return [callback for callback in callbacks if isinstance(callback, CheckpointSaver)]


def savers_in(folder: str, callbacks: Iterable[Callback], run_name: str) -> list[CheckpointSaver]:
    """Those that write into ``folder``. Either side may spell the run's name out."""
    wanted = folder.replace(_RUN_NAME, run_name)
    savers = savers_among(callbacks)
    return [saver for saver in savers if _is_same_folder(_folder_of(saver).replace(_RUN_NAME, run_name), wanted)]


def main_saver(arguments: dict[str, Any]) -> CheckpointSaver | None:
    """The callback among a trainer's ``arguments`` that stands for the ``save_*`` arguments, as it does in Composer."""
    save_folder = arguments.get("save_folder")
    if save_folder is None and not arguments.get("autoresume"):
        return None
    # A subclass may do more than its settings say, so it always runs as a callback.
    savers = [saver for saver in ensure_tuple(arguments.get("callbacks")) if type(saver) is CheckpointSaver]
    resumable = [saver for saver in savers if why_not_resumable(_settings_of(saver)) is None]
    if save_folder is None:
        return next(iter(resumable + savers), None)
    run_name = stable_run_name(arguments.get("run_name")) or _RUN_NAME
    return next(iter(savers_in(str(save_folder), resumable, run_name)), None)


def with_main_saver(arguments: dict[str, Any]) -> dict[str, Any]:
    """A trainer's ``arguments``, with the settings of the ``main_saver`` in place of that callback."""
    if (saver := main_saver(arguments)) is None:
        return arguments
    others = [callback for callback in ensure_tuple(arguments["callbacks"]) if callback is not saver]
    return arguments | _settings_of(saver) | {"callbacks": others}


def why_not_resumable(arguments: dict[str, Any]) -> str | None:
    """The ``save_*`` argument that only Composer's saver can follow, if there is one."""
    for name in ("save_weights_only", "save_ignore_keys"):
        if arguments.get(name):
            return name
    filename = arguments["save_filename"]
    if is_tar(filename) or is_compressed_pt(filename):
        return f"save_filename={filename!r}"
    if arguments["save_num_checkpoints_to_keep"] == 0:
        return "save_num_checkpoints_to_keep=0"
    folder = str(arguments["save_folder"])
    has_other_scheme = "://" in folder and folder.partition("://")[0] not in SCHEMES
    if has_other_scheme or set(re.findall(r"\{[^}]*\}", folder)) - {_RUN_NAME}:
        return f"save_folder={folder!r}"
    return None


def names_taken(savers: Iterable[CheckpointSaver], save_folder: str, save_filename: str) -> tuple[str, ...]:
    """The file names under which ``savers`` write into the trainer's own folder."""
    names = tuple(saver.filename.filename for saver in savers)
    if save_filename.lstrip("/") in names:
        raise ValueError(
            f"A CheckpointSaver callback and the trainer would both write {save_filename} in {save_folder}. "
            "Give the callback another folder or another filename."
        )
    return names


def reserve_the_link(savers: Iterable[CheckpointSaver], save_folder: str, latest_filename: str | None) -> None:
    """Keep ``savers`` in the trainer's own folder from writing its link to its latest checkpoint.

    A saver removes its link and makes it anew, and fails if a save in the background has made it in between.
    """
    if latest_filename is None or "://" in save_folder:
        return
    reserved = latest_filename.lstrip("/").replace("{rank}", "0")
    for saver in savers:
        if saver.latest_filename is not None and saver.latest_filename.filename.replace("{rank}", "0") == reserved:
            saver.latest_filename = None


def before_fit(state: State, backend: Backend | None, is_retry: bool, autoresume: bool) -> None:
    """Get the savers among the callbacks ready for a fit.

    Args:
        state: The trainer's state.
        backend: The trainer's ``save_folder``, if it saves by itself.
        is_retry: Whether the fit has raised before, in this process.
        autoresume: Whether an earlier attempt in ``backend`` was one of this run.
    """
    savers = savers_among(state.callbacks)
    for saver in savers:
        if saver.overwrite and saver.remote_uploader is None:
            _unlink_what_it_overwrites(saver, state.run_name, backend)
    guarded = [saver for saver in savers if not saver.overwrite]
    if guarded and (is_retry or (autoresume and backend is not None and _has_trained(backend))):
        for saver in guarded:
            saver.overwrite = True  # Its files from the steps that are done again are this run's own.


def unlink_before_saving(state: State, name: str) -> None:
    """Keep Composer's ``save_checkpoint`` from writing through a link into one of the run's checkpoints."""
    if dist.get_global_rank() == 0:
        target = Path(get_save_filename(state, name))
        links.remove_if_link(target.parent if state.fsdp_sharded_state_dict_enabled else target)


def forget_later_files(state: State) -> None:
    """After a rollback, have the savers write the later files again, and list and delete each only once."""
    for saver in savers_among(state.callbacks):
        if saver.last_checkpoint_batch is not None and saver.last_checkpoint_batch > state.timestamp.batch:
            saver.last_checkpoint_batch = None
        saved_at = saver.all_saved_checkpoints_to_timestamp
        paths = saver.saved_checkpoints
        paths[:] = [path for path in paths if saved_at.get(path, state.timestamp).batch <= state.timestamp.batch]


def undo_swap(state: State, logger: Logger) -> None:
    """Take back the average that EMA has put into the model for a saver.

    EMA itself waits for the next step. The trainer's checkpoints, the hooks until then and the fit's result would
    depend on when that saver saves.
    """
    for algorithm in state.algorithms:
        if is_composers(algorithm, "EMA") and vars(algorithm)["ema_weights_active"] and savers_among(state.callbacks):
            algorithm.apply(Event.EVAL_END, state, logger)


def _has_trained(backend: Backend) -> bool:
    """Whether an attempt has begun a fit. A saver may have written even before the trainer's first commit."""
    return bool(backend.names("manifests")) or any(attempt.fit for attempt in record.read_attempts(backend))


def _unlink_what_it_overwrites(saver: CheckpointSaver, run_name: str, backend: Backend | None) -> None:
    """Keep a saver in another folder from writing through a link there into a run's checkpoint."""
    folder = Path(format_name_with_dist(saver.folder, run_name))
    if backend is None or not _is_same_folder(str(folder), backend.location):
        for path in (*folder.glob(links.as_glob(saver.filename.filename)), *folder.glob("ep*-ba*")):
            links.remove_if_link(path)


def _settings_of(saver: CheckpointSaver) -> dict[str, Any]:
    """The saver's settings as a trainer's ``save_*`` arguments."""
    return {
        "save_folder": _folder_of(saver),
        "save_filename": saver.filename.filename,
        "save_latest_filename": None if saver.latest_filename is None else saver.latest_filename.filename,
        "save_interval": saver.save_interval,
        "save_overwrite": saver.overwrite,
        "save_num_checkpoints_to_keep": saver.num_checkpoints_to_keep,
        "save_weights_only": saver.weights_only,
        "save_ignore_keys": saver.ignore_keys,
    }


def _folder_of(saver: CheckpointSaver) -> str:
    return str(saver.folder if saver.remote_uploader is None else saver.remote_uploader.remote_folder)


def _is_same_folder(one: str, other: str) -> bool:
    if "://" in one or "://" in other:
        return one.rstrip("/") == other.rstrip("/")
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
