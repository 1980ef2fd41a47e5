"""Check the trainer's arguments, and turn Composer's into what this package does in their place."""

import datetime
import functools
import os
import re
from typing import Any

from composer.core import Time, TimeUnit
from composer.utils import ensure_tuple, format_name_with_dist, format_name_with_dist_and_time, is_compressed_pt, is_tar

from composer_ft.checkpoint.content import RESUME_FILE
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.clock import to_timestamp
from composer_ft.composer_adapter.compat import savers
from composer_ft.composer_adapter.import_checkpoint import ImportingManager
from composer_ft.composer_adapter.run_name import run_name_for
from composer_ft.ledger.branching import Resumes
from composer_ft.ledger.time import Stamp
from composer_ft.storage import branching
from composer_ft.storage.manifest import stays_inside
from composer_ft.storage.retention import Retention
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.utils.logging import log_info

_NEED_OUR_CHECKPOINTS = ("autoresume", "save_on_exception", "hang_timeout", "max_attempts_without_progress")


def saves_by_itself(given: dict[str, Any], has_preemption: bool) -> bool:
    """Whether the trainer writes the ``save_folder``. If not, Composer's saver does, or there is none.

    Raises:
        ValueError: The ``given`` arguments ask for something that the checkpoints could not serve.
    """
    needs = [name for name in _NEED_OUR_CHECKPOINTS if given[name]]
    if given["save_folder"] is None:
        if needs:
            raise ValueError(f"{needs[0]}={given[needs[0]]!r} needs a save_folder.")
        if has_preemption:
            raise ValueError("Preemption needs a save_folder to save to.")
        return False
    parallelism = parallel.why_not_resumable(given.get("parallelism_config"), given.get("model"))
    if (cause := parallelism or savers.why_not_resumable(given)) is None:
        return True
    needs += [name for name in ("keep_every", "keep_best") if given[name] is not None]
    needs += ["Preemption"] if has_preemption else []
    needs += [f"save_interval={given['save_interval']!r}"] if _is_our_interval(given["save_interval"]) else []
    if not needs:
        log_info(f"Composer's saver writes the checkpoints because of {cause}, so this run cannot be resumed exactly.")
        return False
    if parallelism is not None:
        raise ValueError(f"{needs[0]} cannot go with {parallelism}: a restart could not restore it exactly.")
    if cause in ("save_weights_only", "save_ignore_keys"):
        raise ValueError(
            f"{cause} cannot go with {needs[0]}: a restart needs the whole state. For smaller files too, add a "
            "CheckpointSaver callback with that option and another folder."
        )
    return True  # check_save_names refuses the other causes, each with its reason.


def _is_our_interval(interval: Any) -> bool:
    if callable(interval):
        return False
    try:
        Time.from_input(interval, TimeUnit.EPOCH)
    except (TypeError, ValueError):
        return True
    return False


def for_composers_saver(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that Composer's constructor gets only if the saving is left to it."""
    own = ("save_on_exception", "save_in_background")
    saving = {name: value for name, value in given.items() if name.startswith("save_") and name not in own}
    return saving | {"save_folder": str(given["save_folder"])}


def check_save_names(given: dict[str, Any]) -> None:
    """Refuse names under which a restart could not find or read the checkpoints."""
    filename = given["save_filename"]
    if unknown := set(re.findall(r"\{[^}]*\}", str(given["save_folder"]))) - {"{run_name}"}:
        raise ValueError(
            f"save_folder cannot use {min(unknown)}: every rank and every restart must find the same folder."
        )
    if is_tar(filename) or is_compressed_pt(filename):
        raise ValueError(f"save_filename={filename!r} is not supported: a restart needs plain .pt files.")
    for name in filter(None, (filename, given["save_latest_filename"])):
        if not stays_inside(name.lstrip("/")) or name == RESUME_FILE:
            raise ValueError(f"{name!r} cannot be the name of a checkpoint inside the save_folder.")


def checkpoint_manager(
    given: dict[str, Any], run_name: str, coordinator: TorchCoordinator, resumes_trunk: Resumes
) -> ImportingManager:
    """Make the manager of the ``save_folder``."""
    folder = str(given["save_folder"])
    every = str(given["keep_every"]) if isinstance(given["keep_every"], Time) else given["keep_every"]
    best = (given[name] for name in ("keep_best", "best_metric", "best_mode"))
    options = SaveOptions(
        folder=format_name_with_dist(folder, run_name),
        filename=given["save_filename"],
        latest_filename=given["save_latest_filename"],
        format_name=functools.partial(_name_on_rank_zero, run_name),
        retention=Retention(given["save_num_checkpoints_to_keep"], every, *best),
        keep_fit_ends=given["keep_fit_ends"],
        trusted=given["trust_checkpoints"],
        in_background=given["save_in_background"],
        allow_nonfinite=tuple(map(str, ensure_tuple(given["allow_nonfinite"]))),
        resumes_trunk=resumes_trunk,
    )
    others = savers.savers_in(folder, ensure_tuple(given["callbacks"]), run_name)
    names_taken = savers.names_taken(others, folder, options.filename)
    savers.reserve_the_link(others, folder, options.latest_filename)
    return ImportingManager(options, coordinator, names_taken)


def _name_on_rank_zero(run_name: str, pattern: str, now: Stamp) -> str:
    """A checkpoint has the same name whichever rank has survived to save it."""
    pattern = re.sub(r"\{(?:local_|node_)?rank(?::([^{}]*))?\}", lambda found: format(0, found[1] or ""), pattern)
    return str(format_name_with_dist_and_time(pattern, run_name, to_timestamp(now)))


def attempt_limit(given: Any) -> int | None:
    """Check ``max_attempts_without_progress``."""
    if given is not None and (type(given) is not int or given < 1):
        raise ValueError(f"max_attempts_without_progress takes a whole number above 0, not {given!r}.")
    return given


def as_hparams(named: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What ``auto_log_hparams`` is to log of the arguments that Composer's constructor does not get as they were.

    Args:
        named: The arguments that the trainer takes by name.
        given: All arguments, with a ``CheckpointSaver``'s settings if that stands for the ``save_*`` arguments.
    """
    values = named | {name: given.get(name) for name in ("save_folder", "save_latest_filename", "load_path")}
    # Composer would log only the class of these.
    as_text = Time | datetime.timedelta | os.PathLike
    return {name: str(value) if isinstance(value, as_text) else value for name, value in values.items()}


def start_from(given: dict[str, Any]) -> branching.StartFrom | None:
    """Check ``start_from``, before anything is written."""
    if given["start_from"] is None:
        return None
    start = branching.StartFrom.parse(given["start_from"])
    if not given["autoresume"] or given["save_folder"] is None:
        raise ValueError("start_from needs a save_folder of the branch's own, and autoresume=True.")
    if given.get("load_path") is not None:
        raise ValueError("start_from and load_path both say where the run begins. Give one of them.")
    run_name = run_name_for(given.get("run_name"), must_be_stable=True)
    folder = format_name_with_dist(str(given["save_folder"]), run_name)
    branching.check_apart(start, folder)
    return start
