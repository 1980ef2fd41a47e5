import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import re
import sys
import types
import typing
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
from composer.core import Callback, Time

from composer_ft import CheckpointError
from composer_ft.objects import encoding
from composer_ft.objects.graph import Graph
from tests import parts
from tests.parts import Log, crash


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


class Custom:
    pass


class Keeps(Callback):
    def __init__(self, value, from_batch=0):
        self.value, self.from_batch, self.batch, self.loaded = value, from_batch, 0, None

    def batch_end(self, state, logger):
        self.batch = int(state.timestamp.batch)

    def state_dict(self):
        return {"value": self.value if self.batch >= self.from_batch else None}

    def load_state_dict(self, state):
        self.loaded = state["value"]


def script(folder, callback, log, **options):
    parts.trainer(folder, callback, log, **options).fit(train_dataloader=parts.loader(), duration="1ep")


def test_common_state_loads(folder):
    value = [np.arange(3), np.float32(1.5), Time.from_batch(2), {1: (None, "é")}, {3}, torch.ones(2), 2**70]
    crash(script, folder, Keeps(value), after=3)
    script(folder, callback := Keeps(None), Log())
    parts.assert_same(callback.loaded, value)


class Colour(enum.Enum):
    RED = 1


class Point(typing.NamedTuple):
    x: int
    rest: list


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float
    where: Point


@dataclasses.dataclass
class Makes:
    """Creates a file when its constructor runs."""

    path: str

    def __post_init__(self):
        pathlib.Path(self.path).touch()


ORDINARY = [
    collections.deque([1.5, [2]], maxlen=5),
    collections.defaultdict(list, a=[1]),
    collections.defaultdict(collections.Counter, a=collections.Counter("aab")),
    collections.OrderedDict(b=1, a=2),
    collections.ChainMap({1: 2}),
    pathlib.Path("a/b"),
    datetime.datetime(2024, 2, 29, 1, tzinfo=datetime.UTC),
    datetime.datetime(2024, 2, 29, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
    datetime.date(2024, 1, 2),
    *(range(1, 9, 2), slice(3), frozenset({1, "a"}), b"", bytearray(b"a"), 2**3000, 1j, array.array("d", [1])),
    *(decimal.Decimal("0.1"), fractions.Fraction(1, 3), uuid.UUID(int=7), re.compile("a+")),
    *(Colour.RED, Point(1, [2]), Best(0.5, Point(1, [])), types.SimpleNamespace(a=1), argparse.Namespace(a=1)),
    *(np.datetime64("2024-01-01"), np.dtype("f2"), torch.bfloat16, torch.Size([2])),
]


@pytest.mark.quick
def test_ordinary_values_come_back_with_their_types_and_links(folder):
    shared = [1]
    generators = [
        random.Random(1),
        np.random.default_rng(1),
        np.random.RandomState(1),
        torch.Generator().manual_seed(1),
    ]
    crash(script, folder, Keeps([ORDINARY, shared, shared, generators]), after=3)
    script(folder, callback := Keeps(None), Log())
    values, one, other, loaded = callback.loaded
    assert [(type(value), repr(value)) for value in values] == [(type(value), repr(value)) for value in ORDINARY]
    assert one is other
    assert [generator.random() for generator in loaded[:3]] == [generator.random() for generator in generators[:3]]
    parts.assert_same(loaded[3].get_state(), generators[3].get_state())


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.quick
@pytest.mark.parametrize(
    "build",
    [
        lambda path: Reduces(Makes, (path,)),
        lambda path: Reduces(collections.defaultdict, (Makes,)),
        lambda path: Reduces(getattr, (pathlib.Path(path), "touch")),
        lambda path: Reduces(collections.OrderedDict, (), {"append": Makes}, iter([path])),
        lambda path: collections.deque([Touches(pathlib.Path(path))]),
        lambda path: [Makes],
        lambda path: Reduces(Colour, (1,), {"_value_": 2}),
    ],
)
def test_the_ordinary_values_open_no_way_to_run_code(tmp_path, build):
    torch.save({"state": {"model": build(str(tmp_path / "ran"))}}, tmp_path / "bad.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        parts.trainer(None, load_path=str(tmp_path / "bad.pt"))
    assert not (tmp_path / "ran").exists()
    assert Colour.RED.value == 1


def test_a_dataclass_is_made_without_its_constructor(tmp_path, folder):
    value = Makes(str(tmp_path / "ran"))
    (tmp_path / "ran").unlink()
    crash(script, folder, Keeps(value), after=3)
    script(folder, callback := Keeps(None), Log())
    assert (callback.loaded, (tmp_path / "ran").exists()) == (value, False)


@pytest.mark.parametrize(
    "marker",
    [
        (encoding.OBJECT, 1, (encoding.CLASS, "subprocess", "Popen"), {}),
        (encoding.OBJECT, 1, (encoding.CLASS, "torch.fx.graph_module", "GraphModule"), {}),
        (encoding.OBJECT, 1, (encoding.CLASS, "this", "s"), {}),
        (encoding.FUNCTION, "os.system"),
        (encoding.FUNCTION, "torch.nn.functional.handle_torch_function"),
    ],
)
def test_a_saved_object_names_no_class_or_function_outside_the_scripts_libraries(marker):
    with pytest.raises(encoding.Unresolved):
        encoding.Decoder(Graph(), {}, torch.device("cpu")).decode(marker)
    assert "this" not in sys.modules


def test_a_lambda_in_the_state_gets_advice_that_works(folder):
    with pytest.raises(CheckpointError, match=r"(?s)callback Keeps.*cannot be saved.*Keep no lambda"):
        script(folder, Keeps(collections.defaultdict(lambda: 0)), Log())


def test_state_that_a_restart_would_refuse_is_reported_before_training(folder):
    log = Log()
    with pytest.raises(CheckpointError, match=r"(?s)callback Keeps.*Custom.*trust_checkpoints=True"):
        script(folder, Keeps(Custom()), log)
    assert log.steps == []


def test_such_state_that_appears_later_is_reported_at_its_first_save_and_loses_nothing(folder):
    with pytest.raises(CheckpointError, match="Checkpoint 2 is saved, but"):
        script(folder, Keeps(Custom(), from_batch=3), Log())
    with pytest.raises(CheckpointError, match="could run code"):
        script(folder, Keeps(None), Log())
    with torch.serialization.safe_globals([Custom]):
        crash(script, folder, Keeps(None), after=1)
    script(folder, callback := Keeps(None), log := Log(), trust_checkpoints=True)
    assert (type(callback.loaded), log.steps) == (Custom, [4])


def test_load_path_runs_no_pickled_code(tmp_path):
    torch.save({"state": {"model": Touches(tmp_path / "ran")}}, tmp_path / "bad.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        parts.trainer(None, load_path=str(tmp_path / "bad.pt"))
    assert not (tmp_path / "ran").exists()


def test_load_path_evaluates_no_text_from_the_checkpoint(tmp_path):
    code = f"BlurPool(open({str(tmp_path / 'ran')!r}, 'w'))"
    state = {"model": parts.model().state_dict(), "algorithms": [("BlurPool", {"repr": code})]}
    torch.save({"state": state}, tmp_path / "bad.pt")
    with pytest.warns(UserWarning, match="required_on_load"):
        parts.trainer(None, load_path=str(tmp_path / "bad.pt"), load_weights_only=True)
    assert not (tmp_path / "ran").exists()
