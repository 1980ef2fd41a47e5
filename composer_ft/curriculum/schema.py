"""The keys of a curriculum file. Checking them needs no torch, so a mistake shows at once."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from composer_ft.changes import allowed_keys
from composer_ft.curriculum.source import CurriculumError, Source, unknown

_TIME = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?)\s*([a-z]+)")
_WALL_TIME = re.compile(r"(?=\d)(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?")


def _time_in(*units: str) -> BeforeValidator:
    def parse(value: Any) -> str:
        text = str(value).strip().lower()
        if "sec" in units and (wall := _WALL_TIME.fullmatch(text)):
            hours, minutes, seconds = (int(part or 0) for part in wall.groups())
            text = f"{hours * 3600 + minutes * 60 + seconds}sec"
        match = _TIME.fullmatch(text)
        if match is None or match[2] not in units:
            raise ValueError(f"{value!r} is not a number with a unit, such as 2ep. The units are: {', '.join(units)}")
        amount = Decimal(match[1].replace("_", ""))
        if amount <= 0 or amount != int(amount):
            raise ValueError(f"{value!r} must be a whole number above 0")
        return f"{int(amount)}{match[2]}"

    return BeforeValidator(parse)


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_number_as_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_one_or_many)]
Duration = Annotated[str, _time_in("ep", "ba", "sp")]
Interval = Annotated[str, _time_in("ep", "ba", "sp", "tok", "sec")]


class Part(BaseModel):
    """Something to build: a name, and the arguments for it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Stage(_Section):
    name: Text
    data: Text
    duration: Duration
    optimizer: Part | None = None
    scheduler: Part | None = None


class Curriculum(_Section):
    run_name: Text
    seed: int = Field(default=17, ge=0, lt=2**32)
    save_folder: Text
    save_interval: Interval = "1ep"
    save_num_checkpoints_to_keep: int = Field(default=-1, ge=-1)
    save_on_exception: bool = False
    time_limit: Annotated[str, _time_in("sec")] | None = None
    spot_notices: Literal["aws", "gcp", "azure"] | None = None
    metadata_url: str | None = None
    allow_changes: Annotated[Texts, AfterValidator(lambda keys: sorted(allowed_keys(keys)))] = []
    global_train_batch_size: int = Field(gt=0)
    device_train_microbatch_size: int | None = Field(default=None, gt=0)
    progress_bar: bool = True
    model: Part
    optimizer: Part
    scheduler: Part | None = None
    datasets: dict[Text, Part]
    eval_datasets: Texts = []
    eval_interval: Interval | None = None
    stages: list[Stage] = Field(min_length=1)


def validate(source: Source) -> Curriculum:
    try:
        curriculum = Curriculum.model_validate(source.values)
    except ValidationError as invalid:
        errors = [source.error(tuple(error["loc"]), _cause(error)) for error in invalid.errors()]
        raise CurriculumError("\n".join(map(str, errors))) from None

    if curriculum.save_num_checkpoints_to_keep == 0:
        raise source.error(("save_num_checkpoints_to_keep",), "0 would leave nothing to resume from")
    uses = [(("eval_datasets", index), name) for index, name in enumerate(curriculum.eval_datasets)]
    for keys, name in [
        *uses,
        *((("stages", index, "data"), each.data) for index, each in enumerate(curriculum.stages)),
    ]:
        if name not in curriculum.datasets:
            raise source.error(keys, unknown("dataset", name, curriculum.datasets))
    names: set[str] = set()
    for index, stage in enumerate(curriculum.stages):
        if stage.name in names:
            raise source.error(("stages", index, "name"), f"an earlier stage is named {stage.name!r} too")
        names.add(stage.name)
    return curriculum


def _cause(error: Any) -> str:
    if error["type"] == "extra_forbidden":
        section = Stage if error["loc"][0] == "stages" else Curriculum
        return unknown("key", error["loc"][-1], section.model_fields)
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] == "model_type":
        return f"must hold keys with values, such as {{name: ...}}, not {error['input']!r:.60}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    return f"{error['msg']}, not {error['input']!r:.60}"
