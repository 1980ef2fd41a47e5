"""What a launch writes down for the drill to compare."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

RETURNED = "returned"
"""In place of an event: the fit has been saved, and is about to return."""


class Moment(NamedTuple):
    """A place in a run, the same in every launch. It lies before the hooks of its event."""

    fit: int
    step: int
    """The steps that this fit has completed."""
    epoch: int
    event: str
    evaluation: str = ""

    def __str__(self) -> str:
        where = {
            "after_dataloader": f"in step {self.step + 1}",
            "batch_end": f"in step {self.step}",
            "before_dataloader": f"before step {self.step + 1}",
            "epoch_start": f"before step {self.step + 1}",
        }.get(self.event, f"after step {self.step}")
        return f"{where} of fit {self.fit}" + (f", in evaluation {self.evaluation}" if self.evaluation else "")


@dataclass(frozen=True)
class Look:
    moment: Moment
    parts: dict[str, dict[str, str]]
    """Digests of what has to be equal, by part and name."""
    memory: dict[str, str]
    """Digests of what no checkpoint holds by itself, by ``"kind name"``. It matters only if it is used."""
    read: list[str]
    """Those of ``memory`` that were read since the last look, before anything was assigned to them."""


@dataclass
class Journal:
    looks: list[Look] = field(default_factory=list)
    remarks: dict[str, list[Any]] = field(default_factory=dict)

    def said(self, topic: str) -> list[Any]:
        return self.remarks.get(topic, [])

    @classmethod
    def read(cls, path: Path) -> "Journal":
        journal = cls()
        # A kill may have cut the last line short.
        for topic, value in map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ()):
            if topic == "look":
                journal.looks.append(Look(**{**value, "moment": Moment(*value["moment"])}))
            else:
                journal.remarks.setdefault(topic, []).append(value)
        return journal


class Pen:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, topic: str, value: Any) -> None:
        os.write(self._descriptor, json.dumps([topic, value]).encode() + b"\n")
