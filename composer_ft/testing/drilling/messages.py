"""Say what a difference is, and how to fix it."""

from composer_ft.testing.drilling.comparison import EVENTS, Difference
from composer_ft.testing.harness.digests import HASHED
from composer_ft.utils.logging import first_few

_CLAUSES = {"optimizer": "the optimizer's state differs", "buffer": "a buffer differs", "weights": "the weights differ"}
_HIDDEN_STATE = (
    "Something keeps state where the drill cannot see it, such as in a global or a closure. "
    "Move it into a callback's state_dict(), or compute it from state.timestamp."
)
_AFTER_A_RESTART = {
    "data": "The dataset, sampler or collate function depends on something that is not saved, such as a count of its "
    "calls or a generator in a worker. Make each sample a function of its index and the global RNGs, or "
    "give the loader a state_dict(). composer_ft.data.ResumableLoader seeds every sample.",
    "RNG": "Something draws or seeds once in each process, such as at its first call or under `if not "
    "trainer.replaying`. Give that code a generator of its own, or decide by state.timestamp.",
    "learning rate": "The scheduler, or a hook, counts steps for itself. Compute the rate from state.timestamp.",
    "optimizer": "The optimizer keeps state in a closure or a global, or a hook changes it once in each process. Keep "
    "that state in optimizer.state, in param_groups or in an attribute.",
}
_SAVE_IT = (
    "Return it from state_dict() and set it in load_state_dict(), or compute it from state.timestamp. "
    "If it cannot affect training, have the drill ignore {name}."
)
_FOR_A_LOST_ATTRIBUTE = {
    "callback": _SAVE_IT,
    "algorithm": _SAVE_IT,
    "optimizer": "Keep it in optimizer.state or in param_groups, which are saved.",
    "buffer": "Register it with persistent=True. If it is only a cache, have the drill ignore {name}.",
    "module": "Keep numbers, tensors and containers in it, or return it from the module's get_extra_state().",
}
_SEED_ALL = (
    "Pass deterministic_mode=True to the Trainer, and look in the model and the hooks for a generator without a "
    "seed, or for a use of the clock."
)
_WITHOUT_ANY_KILL = {
    "data": "Seed whatever builds, splits or augments the data, as in default_rng(seed), and sort lists of files.",
    "RNG": "Pass seed= to the Trainer, and seed nothing from the clock.",
    "learning rate": "Compute it from state.timestamp's batches, samples or tokens, not from the wall clock.",
}
_SEED_THE_MODEL = (
    "Call composer.utils.reproducibility.seed_all(seed) before building the model: the Trainer's seed comes too late."
)


def after_a_restart(difference: Difference) -> str:
    """Explain how a restarted launch differs from the uninterrupted run."""
    if not difference.is_lost_attribute:
        return f"{_capital(_clause(difference))}.\nFix: {_AFTER_A_RESTART.get(difference.component, _HIDDEN_STATE)}"
    lines = [
        f"{_capital(str(difference.moment))}, the {difference.component} state {first_few(difference.names, 3)} "
        f"was not restored{_values(difference)}."
    ]
    if difference.effect is not None:
        lines.append(f"Its effect: {_clause(difference.effect)}.")
    return "\n".join([*lines, f"Fix: {_FOR_A_LOST_ATTRIBUTE[difference.component].format(name=difference.names[0])}"])


def without_any_kill(difference: Difference) -> str:
    """Explain how two uninterrupted runs differ."""
    is_untrained = difference.component in ("weights", "buffer") and not difference.moment.step
    fix = _SEED_THE_MODEL if is_untrained else _WITHOUT_ANY_KILL.get(difference.component, _SEED_ALL)
    return f"Two runs without any kill differ: {_clause(difference)}.\nFix: {fix}"


def before_any_restart(difference: Difference) -> str:
    """Explain how the killed run's first launch differs, which can only be due to its saves or to chance."""
    return (
        f"A run that saved at every step differs from two that did not: {_clause(difference.effect or difference)}.\n"
        f"Fix: See that no state_dict() changes anything or draws a random number. Or it was chance: {_SEED_ALL}"
    )


def _clause(difference: Difference) -> str:
    if difference.component == EVENTS:
        return f"{difference.moment}, the run comes to {difference.found} instead of {difference.expected or 'an end'}"
    names = "" if difference.component == "data" else f" ({first_few(difference.names, 3)})"
    subject = _CLAUSES.get(difference.component, f"the {difference.component} differs")
    if difference.is_lost_attribute:
        subject = f"the {difference.component} state differs"
    return f"{difference.moment}, {subject}{names}{_values(difference)}"


def _values(difference: Difference) -> str:
    found = difference.found or "missing"
    expected = difference.expected or "missing"
    return "" if found.startswith(HASHED) or expected.startswith(HASHED) else f": {found} instead of {expected}"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
