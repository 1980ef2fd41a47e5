"""The keys of a curriculum file. It needs no torch."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from composer_ft.changes import allowed_keys
from composer_ft.checkpoint.retention import Retention
from composer_ft.curriculum import names
from composer_ft.curriculum.values import (
    Duration,
    Interval,
    Microbatch,
    Name,
    Names,
    Positive,
    Ramp,
    SaveInterval,
    Text,
    WallTime,
    one_or_many,
)
from composer_ft.spelling import unknown

_ARGUMENTS = "<arguments>"


class Part(BaseModel):
    """Something to build: a name or an import path, and the arguments for it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str

    @classmethod
    def of(cls, name: str, /, **arguments: Any) -> "Part":
        return cls(name=name, **{_ARGUMENTS: arguments})

    @property
    def arguments(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return dict(extra.get(_ARGUMENTS, extra))


def _part(kind: str) -> Any:
    def checked(part: Part) -> Part:
        if names.import_path(kind, part.name) is None:
            raise ValueError(f"{unknown(kind, part.name, names.KNOWN[kind])} An import path works too.")
        return part

    examples = Field(json_schema_extra={"properties": {"name": {"examples": list(names.KNOWN[kind])}}})
    short = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value, Part | str)
    return Annotated[Part, short, AfterValidator(checked), examples]


def _by_name(value: Any) -> Any:
    """llm-foundry's ``{name: arguments}``, or a list of parts, which can hold a name twice."""
    if not isinstance(value, dict):
        return one_or_many(value)
    for name, arguments in value.items():
        if not isinstance(arguments, dict | None):
            raise ValueError(f"{name} takes its arguments by name, or {{}} for none, not {arguments!r:.60}")
    # A logger such as W&B has an argument called name.
    return [{"name": str(name), _ARGUMENTS: arguments or {}} for name, arguments in value.items()]


def _parts(kind: str) -> Any:
    spelt = dict[str, dict[str, Any] | None] | list[Part | str] | None
    return Annotated[list[_part(kind)], BeforeValidator(_by_name, spelt)]  # type: ignore[misc]


def _sources(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("a mixture gives each dataset a weight, such as {prose: 0.3, code: 0.7}")
    return value if isinstance(value, dict) else {value: None}


def _patterns(value: Any) -> Any:
    return value if isinstance(value, dict) else one_or_many(value)


Model: Any = _part("model")
Dataset: Any = _part("dataset")
Optimizer: Any = _part("optimizer")
Scheduler: Any = _part("scheduler")
Algorithms: Any = _parts("algorithm")
Callbacks: Any = _parts("callback")
Loggers: Any = _parts("logger")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class EarlyStop(_Section):
    """Move on to the next stage when a metric stalls or reaches a target."""

    monitor: Text
    """One of the model's evaluation metrics."""
    dataset: Name | None = None
    """The evaluation set. It may be left out if the stage has one."""
    patience: Duration | None = None
    """How long the metric may go without improving."""
    target: float | None = None
    """Stop once the metric is this good."""
    min_delta: float = Field(default=0, ge=0)
    """A smaller change is no improvement."""
    mode: Literal["min", "max"] | None = None
    """Which way is better, if the metric does not say."""


class Stage(_Section):
    """One stretch of training."""

    name: Name
    data: Annotated[dict[Name, Ramp | None], BeforeValidator(_sources, str | dict[str, Any]), Field(min_length=1)]
    """A dataset's name, or names with weights. A weight [first, last] ramps over the stage."""
    duration: Duration
    """In ep, ba, sp or tok."""
    global_train_batch_size: Positive | None = None
    device_train_microbatch_size: Microbatch = None
    optimizer: Optimizer | None = None
    """A new optimizer, from this stage on."""
    lr: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The base rate in this stage alone."""
    scheduler: Scheduler | None = None
    """A scheduler for this stage alone, on its clock."""
    algorithms: Algorithms = []
    """Algorithms for this stage alone, on its clock."""
    freeze: Annotated[Any, BeforeValidator(_patterns, str | list[str] | dict[str, Any] | None)] = []
    """Patterns of parameters' names; or patterns with the time at which each thaws."""
    eval_datasets: Names | None = None
    """The sets to score at each eval_interval of this stage."""
    eval_interval: Interval | None = None
    early_stop: EarlyStop | None = None

    @property
    def is_mixture(self) -> bool:
        return any(weight is not None for weight in self.data.values())

    @property
    def shares(self) -> dict[str, tuple[float, float]]:
        """Each dataset's part of the samples, at the stage's start and at its end."""
        weights = {name: weight or (1.0, 1.0) for name, weight in self.data.items()}
        # In the order of the names, so that the order in the file cannot change the rounding.
        totals = [sum(weights[name][end] for name in sorted(weights)) for end in (0, 1)]
        return {name: (first / totals[0], last / totals[1]) for name, (first, last) in weights.items()}

    @property
    def ramps(self) -> bool:
        return any(weight is not None and weight[0] != weight[1] for weight in self.data.values())


class Export(_Section):
    """What to write when the run has finished. Paths are relative to the working directory."""

    huggingface: Text | None = None
    """A folder that transformers loads."""
    safetensors: Text | None = None
    """A file of weights."""
    averaged: bool = False
    """Take the weights of EMA or SWA."""


class Curriculum(_Section):
    """A composer_ft curriculum."""

    run_name: Text
    seed: int = Field(default=17, ge=0, lt=2**32)
    variables: Any = None
    """A place for values that ${variables.name} or an alias refers to."""
    save_folder: Text
    """Relative to the working directory, or a URL such as s3://bucket/prefix."""
    save_interval: SaveInterval = "1ep"
    """In ep, ba, sp or tok; a time such as 10min; or auto."""
    save_num_checkpoints_to_keep: int = Field(default=-1, ge=-1)
    keep_every: Positive | None = None
    """Keep every Nth checkpoint for good."""
    keep_best: Positive | None = None
    """Keep this many of the checkpoints with the best best_metric too."""
    best_metric: Name | None = None
    """An evaluation set and a metric, such as held_out/CrossEntropy."""
    best_mode: Literal["min", "max"] | None = None
    save_in_background: bool = True
    """Train on while a checkpoint is written. It takes the host memory of one checkpoint."""
    save_on_exception: bool = False
    time_limit: WallTime | None = None
    """Save and exit with code 75 before the process has run this long."""
    spot_notices: Literal["aws", "gcp", "azure"] | None = None
    metadata_url: str | None = None
    allow_changes: Annotated[Names, AfterValidator(lambda keys: sorted(allowed_keys(keys)))] = []
    """What may differ from the saved run."""
    global_train_batch_size: Positive
    """The samples of a step, over all ranks."""
    device_train_microbatch_size: Microbatch = None
    device_eval_batch_size: Positive | None = None
    num_workers: int = Field(default=0, ge=0)
    """Loader processes for each rank."""
    precision: Literal["fp32", "amp_fp16", "amp_bf16", "amp_fp8"] | None = None
    parallelism_config: dict[Literal["fsdp", "fsdp2", "tp"], dict[str, Any] | None] | None = None
    """The arguments of Composer's FSDPConfig, FSDP2Config or TPConfig."""
    deterministic_mode: bool = False
    """Use only kernels that give the same bits each time."""
    progress_bar: bool = True
    cache_dir: Text | None = None
    """Where tokenised text is kept."""
    tokenizer: Text | None = None
    """A Hugging Face name or folder, if the model brings none."""
    max_seq_len: Positive | None = None
    model: Model
    optimizer: Optimizer
    scheduler: Scheduler | None = None
    """One curve over the whole run."""
    algorithms: Algorithms = []
    """Algorithms for all stages, on the run's clock."""
    callbacks: Callbacks = []
    loggers: Loggers = []
    datasets: dict[Name, Dataset]
    eval_datasets: Names = []
    """The sets to score at each stage's end."""
    eval_interval: Interval | None = None
    """Score them this often too."""
    eval_subset_num_batches: Positive | None = None
    stages: list[Stage] = Field(min_length=1)
    export: Export | None = None

    def retention(self) -> Retention:
        counts = self.save_num_checkpoints_to_keep, self.keep_every, self.keep_best
        return Retention(*counts, self.best_metric, self.best_mode)

    def batch_size_of(self, stage: Stage) -> int:
        return stage.global_train_batch_size or self.global_train_batch_size

    def often_scored_in(self, stage: Stage) -> list[str]:
        """The sets that are scored within the stage, and not only at its end."""
        chosen = self.eval_datasets if stage.eval_datasets is None else stage.eval_datasets
        watched = [stage.early_stop.dataset] if stage.early_stop and stage.early_stop.dataset else []
        return list(dict.fromkeys([*chosen, *watched]))

    def watched_in(self, stage: Stage) -> str:
        """The set that the stage's ``early_stop`` goes by."""
        return (stage.early_stop and stage.early_stop.dataset) or self.often_scored_in(stage)[0]

    def all_scored(self) -> list[str]:
        within = (name for stage in self.stages for name in self.often_scored_in(stage))
        return list(dict.fromkeys([*self.eval_datasets, *within]))


def json_schema() -> dict[str, Any]:
    schema = Curriculum.model_json_schema()
    interpolation = {"type": "string", "pattern": r"\$\{"}
    for section in (schema, *schema["$defs"].values()):
        for key, value in section["properties"].items():
            described = {name: value.pop(name) for name in ("description", "default") if name in value}
            value.pop("title", None)
            section["properties"][key] = {**described, "anyOf": [value, interpolation]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
