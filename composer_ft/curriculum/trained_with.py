"""Check that a file builds a checkpoint's model, before that is scored or exported. It needs no torch.

The model is never built from the ledger's description, as that could name any code.
"""

from collections.abc import Collection

from composer_ft.curriculum import branch, edits
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.errors import SetupChangedError
from composer_ft.ledger.branching import as_the_script_begins
from composer_ft.ledger.config_diff import Change, Config, compare, side_by_side
from composer_ft.ledger.records import Ledger


def as_begun(curriculum: Curriculum, ledger: Ledger) -> Ledger:
    return as_the_script_begins(ledger, lambda record: branch.resumes(curriculum, record))


def has_only_weights(ledger: Ledger) -> bool:
    """Whether it is the copy that a branch with ``weights_only`` begins from, of which nothing else counts."""
    return ledger.branch is not None and ledger.branch.weights_only and not ledger.own_records


def with_the_saved_seed(curriculum: Curriculum, ledger: Ledger) -> Curriculum:
    """It decides all of a model that is not saved, such as a random buffer that is not persistent."""
    is_known = ledger.records and not has_only_weights(ledger)
    seed = ledger.records[-1].setup.get("seed", {}).get("seed", ledger.seed) if is_known else None
    return curriculum if seed is None else curriculum.model_copy(update={"seed": seed})


def doubt(source: Source, curriculum: Curriculum, number: int, ledger: Ledger, keys: Collection[str]) -> str | None:
    """Say how the file differs under ``keys`` from checkpoint ``number``, whose ``ledger`` that is.

    It raises a ``SetupChangedError`` unless the run itself has made that change since.
    """
    if not (changes := _changes(curriculum, ledger, keys, is_as_trained=True)):
        return None
    difference = f"{source.path} is not what checkpoint {number} was trained with.\n{side_by_side(changes)}"
    newest = as_begun(curriculum, edits.saved_ledger(curriculum))
    if newest.own_records and _changes(curriculum, newest, keys, is_as_trained=False):
        raise SetupChangedError(f"{difference}\nRestore the saved values, or give the run's own KEY=VALUE.")
    return f"{difference}\nThe run has changed that since. For the model as it was, give the saved values as KEY=VALUE."


def _changes(curriculum: Curriculum, ledger: Ledger, keys: Collection[str], is_as_trained: bool) -> list[Change]:
    """Without ``is_as_trained``, a change counts as made that was accepted after the last stage's end."""
    model = edits.describe_model(curriculum)
    if not ledger.own_records:
        of_the_trunk = {} if ledger.branch is None or ledger.branch.weights_only else ledger.branch.model
        return compare({"model": of_the_trunk}, model)
    setups: list[Config] = [record.accepted_setup or record.setup for record in ledger.own_records]
    if is_as_trained:
        setups[-1] = ledger.records[-1].setup
    changes = compare(setups[-1], model)
    for setup, stage in zip(setups, edits.describe_stages(curriculum), strict=False):
        changes += compare(setup, {"algorithms": stage["algorithms"]})
    return [change for change in changes if change.key in keys]
