"""Keep a run on the behaviour that it began with. It needs no torch.

A correction to the tokens, the weighting of the loss, the types of the weights or the order of the data makes a new
*edition*. Each stage's record in the ledger names the run's, and one that names none is of edition 1.
"""

from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.edits import first_stage_of
from composer_ft.errors import CheckpointError
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.records import Ledger
from composer_ft.utils.logging import warn

NEWEST = 2
_LABEL = "edition"
_MEAN_OF_MEANS = "its CrossEntropy score depends on the batches"
_CORRECTED = {
    "mlp": _MEAN_OF_MEANS,
    "torchvision": _MEAN_OF_MEANS,
    "streaming": "on several ranks, an evaluation of shards counts some rows twice",
    "hf_causal_lm": "its loss depends on the microbatch size, and new weights may have 16 bits",
    "hf_classifier": f"labels go by the numbers that their reader gives them, and {_MEAN_OF_MEANS}",
    "text": "documents lack the tokenizer's special tokens",
    "hf": "rows lack the tokenizer's special tokens, their text comes before their input_ids, and several ranks can "
    "leave out much of a stream",
    "image_folder": "16-bit and transparent images look wrong, and some formats are left out",
}


def edition_of(ledger: Ledger) -> int:
    first = first_stage_of(ledger)
    edition: int = NEWEST if first is None else first.setup.get("data", {}).get(_LABEL, 1)
    if edition > NEWEST:
        raise CheckpointError(f"The run is of edition {edition}, and this composer_ft knows {NEWEST}. Upgrade it.")
    return edition


def continues_sources(edition: int) -> bool:
    """Whether a dataset continues between a stage of its own and a mixture, and not only from mixture to mixture."""
    return edition >= 2


def with_edition(config: Config, edition: int) -> Config:
    """Add the edition to a stage's description."""
    return {**config, "data": {**config.get("data", {}), _LABEL: edition}}


def warn_if_older(curriculum: Curriculum, ledger: Ledger) -> None:
    """Say once what an older run goes without, if its file uses any of that."""
    components = [("model", curriculum.model), *(("dataset", dataset) for dataset in curriculum.datasets.values())]
    used = {names.known_name(kind, component.name) for kind, component in components}
    faults = [fault for name, fault in _CORRECTED.items() if name in used]
    if faults and edition_of(ledger) < NEWEST:
        warn(
            f"{curriculum.save_folder} was begun by an earlier composer_ft, and goes on as it began: "
            f"{'; '.join(faults)}. To have these corrected, train into a new save_folder. That run can begin from "
            "this one's weights: write them with composer-ft export, and give that as the model's pretrained."
        )
