"""Build and check all that a curriculum's stages need, so that a mistake in the last shows before the first trains."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from composer.core import Algorithm
from composer.models import ComposerModel
from composer.utils import ParallelismConfig, reproducibility
from torch.optim import Optimizer

from composer_ft.composer_adapter.learning_rates import learning_rate_of
from composer_ft.composer_adapter.parallel import why_not_resumable
from composer_ft.curriculum import branch, early_stop, editions, edits
from composer_ft.curriculum.algorithms import build_algorithm
from composer_ft.curriculum.build import build
from composer_ft.curriculum.components import Context
from composer_ft.curriculum.config.names import is_import_path
from composer_ft.curriculum.config.schema import Component, Curriculum
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.data import Data
from composer_ft.curriculum.dpo import DPO
from composer_ft.curriculum.layout import Layout
from composer_ft.curriculum.lengths import Amount
from composer_ft.curriculum.optimizers import build_optimizer
from composer_ft.curriculum.schedulers import Scheduler, build_scheduler, unit_of
from composer_ft.ledger.records import Ledger
from composer_ft.ledger.time import Span, Stamp
from composer_ft.torch_utils.distributed import waiting_for_rank_zero
from composer_ft.utils.logging import first_few, warn


def build_model(
    source: Source,
    curriculum: Curriculum,
    edition: int = editions.NEWEST,
    will_be_sharded: bool = False,
    needs_weights: bool = True,
) -> tuple[ComposerModel, Context]:
    """Build the model, and the context in which the datasets are built for it."""
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "composer_ft")
    cache = Path(curriculum.cache_dir or default_cache).expanduser().absolute()
    context = Context(
        source.path.absolute().parent,
        cache,
        curriculum.seed,
        curriculum.max_seq_len,
        will_be_sharded,
        needs_weights=needs_weights,
        is_legacy=edition == 1,
        shows_progress=curriculum.progress_bar,
        templates=curriculum.chat_templates(),
    )
    if curriculum.tokenizer is not None:
        component = Component.of("hf_tokenizer", name=curriculum.tokenizer)
        context = replace(context, tokenizer=build(source, ("tokenizer",), "tokenizer", component, context=context))
    reproducibility.seed_all(curriculum.seed)
    model = build(source, ("model",), "model", curriculum.model, context=context)
    context.learn_from(model)
    return model, context


class Plan:
    """Everything that a curriculum names, built for a run that has got as far as ``ledger``."""

    def __init__(self, source: Source, curriculum: Curriculum, ledger: Ledger, will_train: bool = False) -> None:
        curriculum = branch.with_its_seed(curriculum, ledger)
        self.source = source
        self.curriculum = curriculum
        edits.check(source, curriculum, ledger)
        self.edition = editions.edition_of(ledger)
        editions.warn_if_older(curriculum, ledger)
        self.parallelism = _parallelism(source, curriculum)
        will_be_sharded = will_train and self.parallelism is not None
        with waiting_for_rank_zero() if will_be_sharded else contextlib.nullcontext():  # It alone may load weights.
            self.model, self.context = build_model(source, curriculum, self.edition, will_be_sharded)
        if not will_be_sharded:
            branch.check_model(source, curriculum, ledger, getattr(self.model, "base_digest", None))
        self.precision = precision_of(source, curriculum, self.model)
        self.data = Data(source, curriculum, self.context)
        self._unit = unit_of(curriculum.scheduler)
        self.follow(ledger)
        for message in branch.surprises(
            curriculum, ledger, self._first_lengths(), dict(self.layout.passes_begun_anew())
        ):
            warn(message)

        self.scheduler = self._run_scheduler()
        self.algorithms = self._algorithms((), curriculum.algorithms, self._why_no_stage_length())
        self.callbacks = [build(source, ("callbacks", n), "callback", c) for n, c in enumerate(curriculum.callbacks)]
        self.loggers = [build(source, ("loggers", n), "logger", c) for n, c in enumerate(curriculum.loggers)]
        self._stop_rules = [early_stop.rule_of(source, curriculum, n, self.model) for n in range(len(self.stages))]
        self.eval_loaders = {name: self.data.eval_loader(name) for name in curriculum.all_eval_datasets()}
        if self.eval_loaders and not self.model.get_metrics(is_train=False):
            raise source.error(("eval_datasets",), "the model has no evaluation metrics")
        self._optimizer_notes: list[str] = []
        self.optimizer = build_optimizer(
            source, ("optimizer",), curriculum.optimizer, self.model, self._optimizer_notes
        )
        self.base_lrs = self._base_lrs()

    @property
    def horizon(self) -> Span | None:
        """The length of the run in its scheduler's unit, if that is known."""
        return None if self.total is None else Span(self.total.count(self._unit), self._unit)

    def notes(self) -> Iterator[str]:
        """Say what the components that were built drop, cut, alter or leave unused."""
        yield from (f"The model: {note}" for note in self.context.notes)
        yield from dict.fromkeys(self._optimizer_notes)
        for title, notes in self.data.notes.items():
            yield from (f"Dataset {title}: {note}" for note in notes)

    def follow(self, ledger: Ledger) -> None:
        """Plan the stages for a run that has got as far as ``ledger``. Those that it has finished need no data."""
        self.ledger_describes_file = edits.describes_file(ledger)
        self.ledger = replace(ledger, records=list(ledger.records))
        """As it was when the stages were planned."""
        self.layout = Layout(self.source, self.curriculum, self.data, self.ledger)
        self.stages = [self.layout.plan_stage(index) for index in range(len(self.curriculum.stages))]
        start = Stamp() if ledger.trunks_last is None else ledger.trunks_last.on_run_clock(ledger.trunks_last.now)
        self.lay_out(0, Amount.of(start), start.batch_in_epoch)
        for index, planned in enumerate(self.stages):
            stage = planned.stage
            scheduler = None
            if stage.scheduler is not None:
                keys = ("stages", index, "scheduler")
                if planned.why_no_length:
                    raise self.source.error(keys, f"needs the length of the stage, but {planned.why_no_length}")
                scheduler = build_scheduler(self.source, keys, stage.scheduler, planned.duration, planned.shape)
            algorithms = self._algorithms(("stages", index), stage.algorithms, planned.why_no_length, stage.freeze)
            algorithms += [] if stage.loss is None else [DPO(self.model, stage.loss.beta)]
            self.stages[index] = replace(planned, scheduler=scheduler, algorithms=algorithms)

    def lay_out(self, first: int, start: Amount | None, position: int) -> None:
        """Work out the lengths from stage ``first`` on. It begins at ``start``, ``position`` batches into an epoch."""
        for index, planned in enumerate(self.stages[first:], start=first):
            position = position if self.layout.continues_epoch(index) else 0
            length = planned.shape.length_of(planned.duration, position)
            position = (position + (length.batches if length else 0)) % (planned.shape.epoch_batches or 1)
            if planned.record is not None and (planned.is_passed or planned.record.stopped_early):
                length = Amount.of(planned.record.elapsed)
                position = planned.record.now.batch_in_epoch
            self.stages[index] = replace(planned, start=start, length=length)
            start = start and length and start + length
        self.total = start

    def stop_rule_of(self, fit: int) -> early_stop.Rule | None:
        """The rule of the stage that follows so many fits, those of a trunk included."""
        index = fit - self.ledger.inherited
        return self._stop_rules[index] if index < len(self._stop_rules) else None

    def take_algorithms(self, index: int) -> Sequence[Algorithm]:
        """Hand a stage's algorithms over and forget them, so that EMA's copy of the model is freed with its stage."""
        algorithms = self.stages[index].algorithms
        self.stages[index] = replace(self.stages[index], algorithms=())
        return algorithms

    def stage_optimizer(self, index: int, model: torch.nn.Module) -> Optimizer | None:
        """Build the stage's new optimizer, if it has one."""
        keys = ("stages", index, "optimizer")
        component = self.curriculum.stages[index].optimizer
        return component and build_optimizer(self.source, keys, component, model, self._optimizer_notes)

    def _first_lengths(self) -> dict[str, int | None]:
        """The samples of each dataset, in the first stage ahead that has it."""
        ahead = [planned.stage for planned in reversed(self.stages) if not planned.is_passed]
        return {name: self.data.length_of(name, stage) for stage in ahead for name in stage.data}

    def _run_scheduler(self) -> Scheduler | None:
        keys = ("scheduler",)
        if self.curriculum.scheduler is None or all(planned.scheduler for planned in self.stages):
            return None
        if self.horizon is None:
            cause = f"one curve needs the length of the run, but {self._why_no_stage_length()}"
            raise self.source.error(keys, f"{cause}, or give each stage a scheduler")
        if without := [p.stage.name for p in self.stages if p.length and not p.length.count(self._unit)]:
            raise self.source.error(keys, f"it counts {self._unit}, but the data of {first_few(without)} has none")
        return build_scheduler(self.source, keys, self.curriculum.scheduler, self.horizon, self.stages[0].shape)

    def _why_no_stage_length(self) -> str | None:
        """Say why some stage's length, and so the run's, is not known, if it is not."""
        return None if self.total else next(planned.why_no_length for planned in self.stages if not planned.length)

    def _algorithms(
        self, at: Keys, components: list[Component], why_no_length: str | None, freeze: Any = None
    ) -> list[Algorithm]:
        placed = {(*at, "algorithms", number): component for number, component in enumerate(components)}
        if freeze:
            placed[*at, "freeze"] = Component.of("freeze", patterns=freeze)
        causes = {"stage": why_no_length, "run": self._why_no_stage_length()}
        return [build_algorithm(self.source, keys, component, self.model, causes) for keys, component in placed.items()]

    def _base_lrs(self) -> list[float | None]:
        """Find each stage's base learning rate. This also tries the stages' optimizers, which are built again later."""
        lrs: list[float | None] = []
        optimizer = self.optimizer
        has_sam = any(type(algorithm).__name__ == "SAM" for algorithm in self.algorithms)
        for index, stage in enumerate(self.curriculum.stages):
            if has_sam and stage.optimizer is not None:
                raise self.source.error(("stages", index, "optimizer"), "SAM works only with the run's first optimizer")
            optimizer = self.stage_optimizer(index, self.model) or optimizer
            lrs.append(learning_rate_of(optimizer.param_groups[0]) if stage.lr is None else stage.lr)
            if lrs[-1] is None and (stage.scheduler or self.curriculum.scheduler):
                keys = ("stages", index, "scheduler") if stage.scheduler else ("scheduler",)
                raise self.source.error(
                    keys, "has no learning rate to scale, as the optimizer picks its own. Give an lr"
                )
        return lrs


def is_built_empty(curriculum: Curriculum) -> bool:
    """Whether some ranks build the model without its weights."""
    model = curriculum.model
    return model.arguments.get("init_device") in ("meta", "mixed") and not is_import_path(model.name)


def precision_of(source: Source, curriculum: Curriculum, model: ComposerModel) -> str | None:
    """On a GPU Composer's default is amp_fp16, whose loss scaler takes no gradients of 16 bits."""
    if is_import_path(curriculum.model.name):
        return curriculum.precision
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if "dtype" in curriculum.model.arguments:  # Files without this key keep whatever has worked for them.
        if torch.float16 in types:
            raise source.error(("model", "dtype"), "float16 is too narrow to train. Use bfloat16, or lora")
        if torch.bfloat16 in types and curriculum.precision == "amp_fp16":
            raise source.error(("precision",), "cannot train weights of bfloat16. Use amp_bf16")
        types = {parameter.dtype for parameter in model.parameters()}
    return curriculum.precision or ("amp_bf16" if torch.bfloat16 in types and torch.cuda.is_available() else None)


def _parallelism(source: Source, curriculum: Curriculum) -> ParallelismConfig | None:
    given = curriculum.parallelism_config or {}
    if {"fsdp", "fsdp2"} <= given.keys():
        raise source.error(("parallelism_config",), "takes fsdp or fsdp2, not both")
    if "fsdp" in given and not torch.cuda.is_available():
        warn("fsdp needs a GPU, and this machine has none. fsdp2 also runs on the CPU.")
    is_empty = is_built_empty(curriculum)
    if is_empty and "fsdp" in given:  # Only rank 0 may have weights. FSDP2 sends them without being told.
        given = {**given, "fsdp": {**(given["fsdp"] or {}), "sync_module_states": True}}
    configs = {
        name: build(source, ("parallelism_config", name), "parallelism", Component.of(name, **(arguments or {})))
        for name, arguments in given.items()
    }
    if (cause := why_not_resumable(configs, None)) is not None:
        raise source.error(("parallelism_config",), f"a restart cannot restore {cause}")
    if is_empty and not configs.keys() & {"fsdp", "fsdp2"}:
        raise source.error(("model", "init_device"), "needs FSDP: add parallelism_config: {fsdp2: {}}")
    return ParallelismConfig(**configs) if configs else None
