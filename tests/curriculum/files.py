"""Write small curricula, and run them as the command does."""

import json
from pathlib import Path

import torch
from click.testing import CliRunner
from ruamel.yaml import YAML

from composer_ft.cli import main
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.run import run
from tests import parts

YAMLS = Path(__file__).parents[2] / "yamls"
BUILT = []
"""The ``first`` of each dataset that this process has built."""


def numbered(length=20, first=0):
    BUILT.append(first)
    return parts.Numbered(length, first, augment=True)


class OwnGenerator(parts.Numbered):
    def __init__(self):
        super().__init__(12, 500)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        features[1:] += torch.rand(3, generator=self.generator)
        return features, label


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (parts.Numbered(12, 900)[index] for index in range(12))


BASE = {
    "run_name": "test",
    "save_interval": "2ba",
    "progress_bar": False,
    "global_train_batch_size": 4,
    "model": {"name": "tests.parts.model"},
    "optimizer": {"name": "adamw", "lr": 0.1},
    "datasets": {
        **{name: {"name": f"{__name__}.numbered", "first": 100 * n} for n, name in enumerate("abc")},
        "held_out": {"name": f"{__name__}.numbered", "first": 700, "length": 8},
        "own": {"name": f"{__name__}.OwnGenerator"},
        "stream": {"name": f"{__name__}.Stream"},
    },
}


def stage(data, duration, **keys):
    return {"data": data, "duration": duration, **keys}


def write(place, *stages, base=BASE, **keys):
    """A file in block style, so that each value has a line of its own."""
    named = [{"name": f"s{number}", **given} for number, given in enumerate(stages)]
    values = {"save_folder": str(place / "run"), "cache_dir": str(place / "cache"), **base, **keys, "stages": named}
    YAML().dump(json.loads(json.dumps(values)), place / "a.yaml")
    return place / "a.yaml"


def train(file, *callbacks, overrides=()):
    run(*load(Path(file), overrides), callbacks)


def logged(file, *overrides, crash_at=None):
    log = parts.Log(crash_at)
    try:
        train(file, log, overrides=overrides)
    except parts.Crash:
        assert len(log.steps) == crash_at
    return log


def as_script(file, *overrides):
    """For a ``KillTest``."""
    return lambda folder, probe: train(file, probe, overrides=[f"save_folder={folder}", *overrides])


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def line_of(file, fragment):
    text = Path(file).read_text()
    return text[: text.rindex(fragment)].count("\n") + 1
