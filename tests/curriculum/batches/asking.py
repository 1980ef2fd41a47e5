"""Ask for steps as a user does, and keep what a model has received to compare them with."""

import json

import torch
from composer.core import Callback

from tests import parts
from tests.curriculum.files import command, train


def ask(file, step, *overrides):
    result = command("batch", file, *overrides, "--step", step, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(file, step, *overrides):
    result = command("batch", file, *overrides, "--step", step)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def inputs_of(found):
    """The tokens of a step, or its features."""
    return [sample.get("input_ids") or sample["values"]["input"]["values"] for sample in found["samples"]]


def shown(file, steps, *overrides):
    return {step: inputs_of(ask(file, step, *overrides)) for step in steps}


class Received(Callback):
    """By step: the inputs of the forward passes, and whether the weights have moved. It can crash after a step."""

    def __init__(self, crash_at=None):
        self.inputs = {}
        self.labels = {}
        self.idle = set()
        self._crash_at = crash_at

    def batch_start(self, state, logger):
        self._step = int(state.timestamp.batch)
        self._before = torch.nn.utils.parameters_to_vector(state.model.parameters()).clone()
        self.inputs[self._step] = []
        self.labels[self._step] = []

    def before_forward(self, state, logger):
        inputs, labels = (
            state.batch[key] for key in (("input_ids", "labels") if isinstance(state.batch, dict) else (0, 1))
        )
        self.inputs[self._step] += inputs.tolist()
        self.labels[self._step] += labels.tolist()

    def batch_end(self, state, logger):
        self.idle.discard(self._step)
        if torch.equal(self._before, torch.nn.utils.parameters_to_vector(state.model.parameters())):
            self.idle.add(self._step)

    def batch_checkpoint(self, state, logger):
        if self._step == self._crash_at:
            raise parts.Crash


def received(file, *overrides, crash_at=None):
    watcher = Received(crash_at)
    try:
        train(file, watcher, overrides=overrides)
    except parts.Crash:
        assert crash_at is not None
    return watcher
