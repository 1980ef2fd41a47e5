"""Say what a difference is, and what cures it."""

from composer_ft.drill.comparison import COURSE, Difference
from composer_ft.notices import some

_SUBJECTS = {
    "data": "the data differs",
    "RNG": "the RNG differs",
    "rate": "the learning rate differs",
    "optimizer": "the optimizer's state differs",
    "buffer": "a buffer differs",
    "weights": "the weights differ",
    "loss": "the loss differs",
}
_HIDDEN_STATE = (
    "Something keeps state where the drill cannot see it, such as in a global or a closure. "
    "Move it into a callback's state_dict(), or compute it from state.timestamp."
)
_AFTER_A_RESTART = {
    "data": "The dataset, sampler or collate function depends on something that is not saved, such as a count of its "
    "calls or a generator in a worker. Make each sample a function of its index and the global random streams, or "
    "give the loader a state_dict(). composer_ft.data.ResumableLoader seeds every sample.",
    "RNG": "Something draws or seeds once in each process, such as at its first call or under `if not "
    "trainer.replaying`. Give that code a generator of its own, or decide by state.timestamp.",
    "rate": "The scheduler, or a hook that sets the rate, counts for itself. Compute the rate from state.timestamp.",
    "optimizer": "The optimizer does not get back all that it had, or a hook changes it once in each process. Keep its "
    "state in optimizer.state and param_groups, and let load_state_dict() restore it unchanged.",
}
_KEEP_IT = (
    "Return it from state_dict() and set it in load_state_dict(), or compute it from state.timestamp. "
    "If it cannot affect training, have the drill ignore {name}."
)
_FORGOTTEN = {
    "callback": _KEEP_IT,
    "algorithm": _KEEP_IT,
    "optimizer": "Keep it in optimizer.state or in param_groups, which are saved.",
    "buffer": "Register it with persistent=True. If it is only a cache, have the drill ignore {name}.",
    "module": "Make it a persistent buffer, or return it from the module's get_extra_state().",
}
_KERNELS = (
    "Pass deterministic_mode=True to the Trainer, and look in the model and the hooks for a generator without a "
    "seed, or for a use of the clock."
)
_BETWEEN_STRAIGHT_RUNS = {
    "data": "Seed whatever builds, splits or augments the data, as in default_rng(seed), and sort lists of files.",
    "RNG": "Pass seed= to the Trainer, and seed nothing from the clock.",
    "rate": "Compute the rate from state.timestamp's batches, samples or tokens, not from the wall clock.",
}
_SEED_THE_MODEL = (
    "Call composer.utils.reproducibility.seed_all(seed) before building the model: the Trainer's seed comes too late."
)


def after_a_restart(difference: Difference) -> str:
    if not difference.is_forgotten:
        return f"{_sentence(difference)}\nCure: {_AFTER_A_RESTART.get(difference.part, _HIDDEN_STATE)}"
    lines = [
        f"{_capital(str(difference.moment))}, the {difference.part} state {some(difference.names, 3)} "
        f"was not restored{_values(difference)}."
    ]
    if difference.effect is not None:
        lines.append(f"Its effect: {_clause(difference.effect)}.")
    return "\n".join([*lines, f"Cure: {_FORGOTTEN[difference.part].format(name=difference.names[0])}"])


def between_straight_runs(difference: Difference) -> str:
    is_untrained = difference.part in ("weights", "buffer") and not difference.moment.step
    cure = _SEED_THE_MODEL if is_untrained else _BETWEEN_STRAIGHT_RUNS.get(difference.part, _KERNELS)
    return f"Two runs without any kill part: {_clause(difference)}.\nCure: {cure}"


def before_any_restart(difference: Difference) -> str:
    return (
        f"A run that saved at every step parted from two that did not: {_clause(difference.effect or difference)}.\n"
        f"Cure: See that no state_dict() changes anything or draws a random number. Or it was chance: {_KERNELS}"
    )


def _sentence(difference: Difference) -> str:
    return f"{_capital(_clause(difference))}."


def _clause(difference: Difference) -> str:
    if difference.part == COURSE:
        return f"{difference.moment}, the run comes to {difference.found} instead of {difference.expected or 'an end'}"
    names = "" if difference.part == "data" else f" ({some(difference.names, 3)})"
    subject = f"the {difference.part} state differs" if difference.is_forgotten else _SUBJECTS[difference.part]
    return f"{difference.moment}, {subject}{names}{_values(difference)}"


def _values(difference: Difference) -> str:
    found, expected = difference.found or "missing", difference.expected or "missing"
    return "" if found.startswith("#") or expected.startswith("#") else f": {found} instead of {expected}"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
