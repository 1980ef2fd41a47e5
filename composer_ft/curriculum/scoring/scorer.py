"""Score checkpoints on a file's evaluation sets, in the way that its run evaluates."""

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from composer.core import get_precision_context
from composer.models import ComposerModel
from composer.utils import reproducibility

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.composer_adapter.state.trainer_objects import device_of
from composer_ft.curriculum.components.models.model import Model
from composer_ft.curriculum.components.stored_samples import StoredSamples
from composer_ft.curriculum.config.schema import Component, Curriculum, Stage
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.data import Data
from composer_ft.curriculum.evaluation import evaluators, is_higher_better
from composer_ft.curriculum.plan import build_model
from composer_ft.curriculum.scoring import recipes
from composer_ft.curriculum.scoring.own_code import ImportedCode
from composer_ft.curriculum.scoring.ranks import on_one_rank
from composer_ft.curriculum.scoring.restored import restored, stage_of
from composer_ft.data.implicit_state import ImplicitState
from composer_ft.data.libraries import is_mosaic_stream
from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Ledger
from composer_ft.objects.fields import count_of
from composer_ft.objects.graph import Graph
from composer_ft.trainer import Trainer

_PARAMETERS_WORTH_A_COLLECTION = 1_000_000


class Scorer:
    """Holds the evaluation sets of one version of a file. It builds no training data."""

    def __init__(
        self, source: Source, curriculum: Curriculum, edition: int, code: ImportedCode, say: Callable[[str], None]
    ) -> None:
        """``say`` logs a line, unless it has already."""
        self._say = say
        self._source = source
        self._curriculum = curriculum
        self._edition = edition
        with code.building_the_model():
            model, context = build_model(source, curriculum, edition)
        self._unused_model: ComposerModel | None = model
        self._is_large = sum(map(count_of, model.parameters())) > _PARAMETERS_WORTH_A_COLLECTION
        if not (metrics := model.get_metrics(is_train=False)):
            raise source.error(("eval_datasets",), "the model has no evaluation metrics")
        self._cache = tempfile.TemporaryDirectory(prefix="composer_ft-eval-")
        data = Data(source, _with_own_caches(curriculum, self._cache.name), context)
        self._data = data
        self._loaders = {name: data.eval_loader(name) for name in curriculum.all_eval_datasets()}
        self._states = {name: ImplicitState(Graph(), torch.device("cpu")) for name in self._loaders}
        self._code = recipes.code_of_algorithms(source, curriculum, model)
        self._configuration = recipes.configuration_of(model)
        self.recipes: dict[str, str] = {}
        """By evaluation set."""
        for name, loader in self._loaders.items():
            self._states[name].add(loader, "")
            with self._from_its_start(name):
                self.recipes[name] = recipes.recipe_of(curriculum, model, loader, code.of_the_model)
            for note in data.notes[name]:
                say(f"Dataset {name}: {note}")
        self.rises = {
            f"{dataset}/{name}": is_higher_better(name, metric)
            for dataset in self._loaders
            for name, metric in metrics.items()
        }
        """By ``dataset/Metric``, whether higher is better, or None if nothing says."""
        if curriculum.best_metric is not None:
            self.rises[curriculum.best_metric] = curriculum.best_mode == "max"

    def settings_for(self, ledger: Ledger) -> str:
        return recipes.settings_of(
            self._curriculum, stage_of(self._curriculum, ledger), self._code, self._configuration
        )

    def scores(
        self, ledger: Ledger, snapshot: Snapshot, title: str, datasets: Sequence[str]
    ) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield each of ``datasets`` with its scores, as soon as it has them."""
        yield from self._scores(self._new_model(), ledger, snapshot, title, datasets)
        if self._is_large:
            gc.collect()  # Cycles hold the model, which must not lie beside the next.

    def close(self) -> None:
        self._cache.cleanup()

    def _scores(
        self, model: ComposerModel, ledger: Ledger, snapshot: Snapshot, title: str, datasets: Sequence[str]
    ) -> Iterator[tuple[str, dict[str, float]]]:
        trained_on = ledger.records[-1].setup.get("model", {}).get("frozen weights")
        if trained_on not in (None, getattr(model, "base_digest", None)):
            raise CheckpointError(
                f"{self._source.path}: the pretrained weights are not those that the adapters were trained on."
            )
        ranks = max(len(snapshot.ranks), 1)
        stage = stage_of(self._curriculum, ledger)
        with restored(self._source, self._curriculum, model, ledger, snapshot, title) as trainer:
            for name in datasets:
                yield name, self._evaluate(trainer, stage, name, ranks)

    def _new_model(self) -> ComposerModel:
        model = self._unused_model
        self._unused_model = None
        return build_model(self._source, self._curriculum, self._edition)[0] if model is None else model

    def _evaluate(self, trainer: Trainer, stage: Stage, name: str, ranks: int) -> dict[str, float]:
        state = trainer.state
        batch = state.timestamp.batch.value
        loader = self._loaders[name]
        if isinstance(loader.dataset, StoredSamples):  # On several ranks, a subset can reach further.
            loader = self._data.eval_loader(name, ranks)
        curriculum, stage, loader = on_one_rank(self._curriculum, stage, loader, ranks, batch)
        model: Any = state.model
        if isinstance(model, Model):
            with get_precision_context(state.precision, state.precision_config):
                model.begin_stage(getattr(loader.dataset, "is_packed", False), device_of(state))
        # So that a model which draws random numbers scores the same, whatever was scored before.
        reproducibility.seed_all(curriculum.seed)
        with self._from_its_start(name):
            trainer.eval(evaluators(curriculum, model, {name: loader}, stage))
        values = {}
        for metric in state.eval_metrics[name]:
            value: Any = state.eval_metric_values[metric]
            if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                values[metric] = float(value)
            else:
                self._say(f"{metric} is left out, as it is not one number.")
        return values

    def _from_its_start(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Have each checkpoint see the same samples, also of a dataset that keeps a state of its own."""
        dataset: Any = self._loaders[name].dataset
        if is_mosaic_stream(dataset):
            dataset.next_epoch = 0
        return self._states[name].preserved()


def _with_own_caches(curriculum: Curriculum, folder: str) -> Curriculum:
    """mosaicml-streaming lets only one job use a cache, so a shared one would keep the run from restarting."""
    datasets = dict(curriculum.datasets)
    for number, (name, component) in enumerate(curriculum.datasets.items()):
        if curriculum.kind_of(name) == "streaming" and component.arguments.get("remote"):
            datasets[name] = Component.of(component.name, **component.arguments | {"local": f"{folder}/{number}"})
    return curriculum.model_copy(update={"datasets": datasets})
