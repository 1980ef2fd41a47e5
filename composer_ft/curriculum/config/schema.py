"""The keys of a curriculum file. The line under each key is its description in the JSON Schema and the manual."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.values import (
    CountOrTime,
    Duration,
    Interval,
    Location,
    Microbatch,
    Name,
    Names,
    Positive,
    Ramp,
    SaveInterval,
    Step,
    Text,
    Timeout,
    WallTime,
    one_or_many,
)
from composer_ft.ledger.config_diff import allowed_keys
from composer_ft.storage.retention import Retention
from composer_ft.utils.parsing import unknown

_ARGUMENTS = "<arguments>"
"""Keeps arguments apart from the component's name, since a logger such as W&B has an argument called name."""


class Component(BaseModel):
    """Something to build, such as a model or an optimizer: a name, and the arguments beside it."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True)

    name: str
    """A built-in name, or the import path of your own function or class."""

    @classmethod
    def of(cls, name: str, /, **arguments: Any) -> "Component":
        return cls(name=name, **{_ARGUMENTS: arguments})

    @property
    def arguments(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return dict(extra.get(_ARGUMENTS, extra))


def _with_a_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _component(kind: str) -> Any:
    """Make the type of one component of a kind. The file may give its name alone."""

    def checked(component: Component) -> Component:
        if names.import_path(kind, component.name) is None:
            raise ValueError(f"{unknown(kind, component.name, names.KNOWN[kind])} An import path works too.")
        return component

    examples = Field(json_schema_extra={"properties": {"name": {"examples": list(names.KNOWN[kind])}}})
    name_alone = BeforeValidator(_with_a_name, Component | str)
    return Annotated[Component, name_alone, AfterValidator(checked), examples]


def _components(kind: str) -> Any:
    """Make the type of any number of components of a kind."""
    spellings = dict[str, dict[str, Any] | None] | list[Component | str] | None
    return Annotated[list[_component(kind)], BeforeValidator(_as_list, spellings)]  # type: ignore[misc]


def _as_list(value: Any) -> Any:
    """Accept llm-foundry's ``{name: arguments}`` as well as a list of components, which can hold a name twice."""
    if not isinstance(value, dict):
        return one_or_many(value)
    for name, arguments in value.items():
        if not isinstance(arguments, dict | None):
            raise ValueError(f"{name} takes its arguments by name, or {{}} for none, not {arguments!r:.60}")
    return [{"name": str(name), _ARGUMENTS: arguments or {}} for name, arguments in value.items()]


def _weights(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("a mixture gives each dataset a weight, such as {prose: 0.3, code: 0.7}")
    return value if isinstance(value, dict) else {value: None}


Model: Any = _component("model")
Dataset: Any = _component("dataset")
Optimizer: Any = _component("optimizer")
Scheduler: Any = _component("scheduler")
Algorithms: Any = _components("algorithm")
Callbacks: Any = _components("callback")
Loggers: Any = _components("logger")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class EarlyStop(_Section):
    """Move on to the next stage when a metric stalls or reaches a target."""

    monitor: Text
    """The name of one of the model's evaluation metrics, such as CrossEntropy."""
    dataset: Name | None = None
    """The evaluation set to watch, which may be left out if the stage has only one."""
    patience: Duration | None = None
    """Move on at the first evaluation that comes this long after the best one, in ep, ba, sp or tok."""
    target: float | None = None
    """Move on once the metric is this good."""
    min_delta: float = Field(default=0, ge=0)
    """A change of at most this much does not count as an improvement."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better; needed only if neither the metric nor its name says."""


class Loss(_Section):
    """What a stage trains on in place of the model's own loss."""

    name: Literal["dpo"]
    """Direct preference optimisation, on preferences, against the model as it was when the stage began."""
    beta: float = Field(default=0.1, gt=0, allow_inf_nan=False)
    """The higher it is, the closer the model stays to that reference."""


class Stage(_Section):
    """One stretch of training, which runs as one fit()."""

    name: Name
    """A name that no other stage has."""
    data: Annotated[dict[Name, Ramp | None], BeforeValidator(_weights, str | dict[str, Any]), Field(min_length=1)]
    """A dataset's name, or a mixture such as {prose: 30, code: 70}; a weight [first, last] ramps over the stage."""
    duration: Duration
    """The stage's length in ep, ba, sp or tok, but not in wall time, which would give another model at each run."""
    global_train_batch_size: Positive | None = None
    """The samples of a step over all ranks, for this stage only."""
    device_train_microbatch_size: Microbatch = None
    """The samples of one forward pass on a rank, or auto on a GPU, for this stage only."""
    max_seq_len: Positive | None = None
    """The number of tokens in a sample of text, for this stage's training only."""
    loss: Annotated[Loss | None, BeforeValidator(_with_a_name, Loss | Literal["dpo"] | None)] = None
    """Another loss than the model's own, such as {name: dpo, beta: 0.1}."""
    optimizer: Optimizer | None = None
    """A new optimizer, from this stage on."""
    lr: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The base learning rate, which the scheduler scales, for this stage only."""
    scheduler: Scheduler | None = None
    """A scheduler that replaces the run's for this stage, with its times counted from the stage's start."""
    algorithms: Algorithms = []
    """More algorithms for this stage only, with their times counted from the stage's start."""
    freeze: Annotated[Any, BeforeValidator(one_or_many, str | list[str] | dict[str, Any] | None)] = []
    """Name patterns of the parameters to freeze in this stage, or a map from each pattern to when it unfreezes."""
    eval_datasets: Names | None = None
    """The datasets to evaluate at each eval_interval of this stage; they are evaluated at every stage's end too."""
    eval_interval: Interval | None = None
    """How often to evaluate within this stage, counted from the run's start."""
    early_stop: EarlyStop | None = None
    """End the stage before its duration, when a metric stalls or reaches a target."""

    @property
    def is_mixture(self) -> bool:
        return any(weight is not None for weight in self.data.values())

    @property
    def is_dpo(self) -> bool:
        return self.loss is not None

    @property
    def shares(self) -> dict[str, tuple[float, float]]:
        """Each dataset's fraction of the samples, at the stage's start and at its end."""
        weights = {name: weight or (1.0, 1.0) for name, weight in self.data.items()}
        # In the order of the names, so that the order in the file cannot change the rounding.
        totals = [sum(weights[name][end] for name in sorted(weights)) for end in (0, 1)]
        return {name: (first / totals[0], last / totals[1]) for name, (first, last) in weights.items()}

    @property
    def ramps(self) -> bool:
        return any(weight is not None and weight[0] != weight[1] for weight in self.data.values())


class Export(_Section):
    """What to write when the run has finished, at a path relative to the working directory or at a bucket's URL."""

    huggingface: Location | None = None
    """A folder that transformers loads, with LoRA merged in."""
    safetensors: Location | None = None
    """A .safetensors file of the weights."""
    averaged: bool = False
    """Export the averaged weights of EMA or SWA."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The type to write the weights in; by default that in which they trained, and float32 with LoRA merged in."""


class StartFrom(_Section):
    """Begin at a checkpoint of another run, the trunk: by default its newest. The trunk is only read."""

    run: Location
    """The trunk's save_folder: a path relative to the working directory, or an object store's URL."""
    stage: Name | None = None
    """Begin at the end of the trunk's stage of this name."""
    step: Step | None = None
    """Begin at the checkpoint that the trunk saved after this many steps."""
    checkpoint: Positive | None = None
    """Begin at the checkpoint with this number, as composer-ft status lists them."""
    weights_only: bool = False
    """Take the weights alone. The optimizer, the clock and the data begin anew."""


def _with_a_run(value: Any) -> Any:
    return {"run": value} if isinstance(value, str) else value


class Curriculum(_Section):
    """A composer_ft curriculum: one model, trained through stages."""

    run_name: Text
    """The run's name, as the loggers show it."""
    seed: int = Field(default=17, ge=0, lt=2**32)
    """The seed of the model's first weights, the data and the training; a branch has its trunk's by default."""
    variables: Any = None
    """A free place for values that ${variables.name} or a YAML alias refers to."""
    save_folder: Location
    """Where the run is saved and resumed from: a path relative to the working directory, or an object store's URL."""
    start_from: Annotated[StartFrom | None, BeforeValidator(_with_a_run, StartFrom | str | None)] = None
    """Make this run a branch of another, such as {run: runs/trunk, stage: domain}, with the stages that follow."""
    save_interval: SaveInterval = "1ep"
    """How often to save, besides at each stage's end: in ep, ba, sp or tok, a wall time such as 10min, or auto."""
    save_num_checkpoints_to_keep: int = Field(default=-1, ge=-1)
    """How many of the newest checkpoints to keep, or -1 for all; the ends of stages count like any other."""
    keep_every: CountOrTime | None = None
    """Also save and keep, for good, each multiple of a time such as 1000ba; a number N keeps every Nth checkpoint."""
    keep_best: Positive | None = None
    """Also keep this many checkpoints with the best best_metric."""
    best_metric: Name | None = None
    """The evaluation set and the metric that keep_best goes by, such as held_out/CrossEntropy."""
    best_mode: Literal["min", "max"] | None = None
    """Whether a lower or a higher best_metric is better."""
    save_in_background: bool = True
    """Keep training while a checkpoint is written, which takes the host memory of one checkpoint."""
    save_on_exception: bool = False
    """After an error in the loader, the forward pass or the backward pass, save the last completed step."""
    time_limit: WallTime | None = None
    """Save and exit with code 75 before the process has run this long, such as 3h50m."""
    hang_timeout: Timeout | None = None
    """Exit with code 75 after this long without progress: seconds, or a time such as 10min."""
    max_attempts_without_progress: Positive | None = None
    """Refuse to start, with exit code 1, once this many attempts in a row have saved nothing."""
    allow_nonfinite: Names = []
    """Name patterns of the weights that become NaN or infinite on purpose; in any other, that ends the run."""
    spot_notices: Literal["aws", "gcp", "azure"] | None = None
    """Save and exit with code 75 when this cloud announces that it will reclaim the machine."""
    metadata_url: str | None = None
    """The metadata service to ask for spot notices, as http://host:port; by default the cloud's own."""
    notice: Timeout | None = None
    """How long the platform waits before it kills the job, for a warning if a stop takes longer; by default 30s."""
    allow_changes: Annotated[Names, AfterValidator(lambda keys: sorted(allowed_keys(keys)))] = []
    """What may differ from the saved run in stages that have begun, such as [lr, data]."""
    global_train_batch_size: Positive
    """The samples of a step, over all ranks."""
    device_train_microbatch_size: Microbatch = None
    """The samples of one forward pass on a rank, or auto on a GPU; by default a rank's whole batch."""
    device_eval_batch_size: Positive | None = None
    """The samples of an evaluation batch on each rank; by default a rank's share of the training batch."""
    num_workers: int = Field(default=0, ge=0)
    """The number of data loader processes for each rank."""
    precision: Literal["fp32", "amp_fp16", "amp_bf16", "amp_fp8"] | None = None
    """The numerical precision of training; by default Composer's choice, or on a GPU amp_bf16 for bfloat16 weights."""
    parallelism_config: dict[Literal["fsdp", "fsdp2", "tp"], dict[str, Any] | None] | None = None
    """fsdp2 or fsdp, with the arguments of Composer's config for it, such as {fsdp2: {}}; by default DDP."""
    dist_timeout: Timeout | None = None
    """How long a rank waits for the others in a collective: seconds, or a time such as 10min; by default 300s."""
    compile_config: dict[str, Any] | None = None
    """Compile the model with these arguments of torch.compile, or with {} for none."""
    deterministic_mode: bool = False
    """Use only kernels that give bitwise equal results each time."""
    rank_invariant: bool = False
    """Give the same bits on any number of ranks. It needs a number as device_train_microbatch_size."""
    progress_bar: bool = True
    """Show a progress bar for the stage that is training."""
    cache_dir: Location | None = None
    """Where tokenised text is cached; by default $XDG_CACHE_HOME/composer_ft, or else ~/.cache/composer_ft."""
    tokenizer: Text | None = None
    """The Hugging Face name or the folder of the tokenizer for text datasets; by default the model's."""
    max_seq_len: Positive | None = None
    """The number of tokens in a sample of text; by default the model's."""
    model: Model
    """The model: a built-in name or an import path, with its arguments."""
    optimizer: Optimizer
    """The optimizer: a built-in name or an import path, with its arguments and any param_groups."""
    scheduler: Scheduler | None = None
    """One learning rate schedule over all stages together; by default the learning rate is constant."""
    algorithms: Algorithms = []
    """Algorithms for all stages, as {name: arguments} or as a list, with their times counted from the run's start."""
    callbacks: Callbacks = []
    """Composer callbacks, as {name: arguments} or as a list."""
    loggers: Loggers = []
    """Composer loggers, as {name: arguments} or as a list."""
    datasets: dict[Name, Dataset]
    """The datasets under names of your choice, each a built-in name or an import path with its arguments."""
    eval_datasets: Names = []
    """The names of the datasets to evaluate at each stage's end."""
    eval_first: bool = False
    """Also evaluate before the first step."""
    eval_interval: Interval | None = None
    """Also evaluate this often, counted from the run's start: in ep, ba, sp or tok, or a wall time."""
    eval_subset_num_batches: Positive | None = None
    """Evaluate only this many batches of each dataset; by default all."""
    stages: list[Stage] = Field(min_length=1)
    """The stages, in the order in which they train."""
    export: Export | None = None
    """Where to write the weights when the run has finished, and again at each later attempt."""

    @property
    def run_folder(self) -> str:
        """``save_folder`` with Composer's ``{run_name}`` filled in."""
        return self.save_folder.replace("{run_name}", self.run_name)

    def retention(self) -> Retention:
        counts = self.save_num_checkpoints_to_keep, self.keep_every, self.keep_best
        return Retention(*counts, self.best_metric, self.best_mode)

    def kind_of(self, dataset: str) -> str:
        """The built-in name, or else the import path, of what builds a dataset."""
        return names.known_name("dataset", self.datasets[dataset].name)

    def has_conversations(self, dataset: str) -> bool:
        return self.kind_of(dataset) in ("chat", "preferences")

    def is_a_built_in_stream(self, dataset: str) -> bool:
        is_streamed = str(self.datasets[dataset].arguments.get("streaming")).lower() in ("true", "yes", "on", "1")
        return self.kind_of(dataset) == "streaming" or (self.kind_of(dataset) == "hf" and is_streamed)

    def chat_templates(self) -> list[Any]:
        """The different templates that the datasets name."""
        conversations = filter(self.has_conversations, self.datasets)
        named = [self.datasets[name].arguments.get("template") for name in conversations]
        return [template for place, template in enumerate(named) if template and template not in named[:place]]

    def batch_size_of(self, stage: Stage) -> int:
        return stage.global_train_batch_size or self.global_train_batch_size

    def microbatch_size_of(self, stage: Stage) -> Any:
        return stage.device_train_microbatch_size or self.device_train_microbatch_size

    def eval_interval_of(self, stage: Stage) -> str | None:
        return stage.eval_interval or self.eval_interval

    def interval_eval_datasets(self, stage: Stage) -> list[str]:
        """The datasets that are evaluated within the stage, and not only at its end."""
        chosen = self.eval_datasets if stage.eval_datasets is None else stage.eval_datasets
        watched = [stage.early_stop.dataset] if stage.early_stop and stage.early_stop.dataset else []
        return list(dict.fromkeys([*chosen, *watched]))

    def early_stop_dataset(self, stage: Stage) -> str:
        return (stage.early_stop and stage.early_stop.dataset) or self.interval_eval_datasets(stage)[0]

    def all_eval_datasets(self) -> list[str]:
        """The datasets that are evaluated at each stage's end: all that the top or any stage names."""
        within = (name for stage in self.stages for name in self.interval_eval_datasets(stage))
        return list(dict.fromkeys([*self.eval_datasets, *within]))


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a curriculum file. Any value may also be an interpolation, ``${...}``."""
    schema = Curriculum.model_json_schema()
    interpolation = {"type": "string", "pattern": r"\$\{"}
    for section in (schema, *schema["$defs"].values()):
        for key, value in section["properties"].items():
            described = {name: value.pop(name) for name in ("description", "default") if name in value}
            value.pop("title", None)
            section["properties"][key] = {**described, "anyOf": [value, interpolation]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
