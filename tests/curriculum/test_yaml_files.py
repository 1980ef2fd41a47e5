"""A file's limits, its control characters and its quoted numbers."""

import inspect
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import click
import pytest
import torch
from composer.algorithms import EMA, SWA, StochasticDepth
from composer.callbacks import EarlyStopper
from composer.loggers import WandBLogger
from pydantic import TypeAdapter, ValidationError

from composer_ft.algorithms import Freeze
from composer_ft.cli.messages import plain_messages
from composer_ft.curriculum.build import _coerce, as_numbers, build
from composer_ft.curriculum.components import BadArgument
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.config.source import read
from composer_ft.curriculum.config.values import Location
from composer_ft.errors import CurriculumError
from composer_ft.utils.logging import log_info
from tests.curriculum.files import BASE, command, line_of, stage, write

ESCAPES = "\x1b]0;title\x07\x9b2J"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J"


def chain(first, link, length=30, is_reversed=False):
    lines = [f"a0: {first}", *(f"a{n}: {link.replace('@', f'a{n - 1}')}" for n in range(1, length))]
    return "\n".join(reversed(lines) if is_reversed else lines)


TOO_MUCH = {
    "lists": (chain("[x, x]", "['${@}', '${@}']"), r":15: a14.1: .*100,000 values"),
    "maps": (chain("{}", "{p: '${@}', q: '${..@}'}", is_reversed=True), r":1: a29.p: .*100,000 values"),
    "texts": (chain("xx", "${@}${@}"), r":23: a22: .*10,000,000 characters"),
    "reversed texts": (chain("xx", "${.@}${oc.select:@}", 26, True), r":1: a25: .*10,000,000 characters"),
    "one text": (f"a: {'x' * 100_000}\nb: {'${a}' * 200}", r":2: b: .*10,000,000 characters"),
    "aliased text": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 200}]", r":2: .*10,000,000 characters"),
    "depth": (chain("x", "['${@}']", 40), r":34: a33.0: .*32 levels"),
    "long chain": (chain("x", "${@}", 300, True), r":1: a299: .*too many others"),
    "cycle of lists": ("a: ['${b}']\nb: ['${a}']", r":1: a.0: .*back to itself"),
    "cycle of texts": ("a: x${b}\nb: x${a}", r":1: a: .*back to itself"),
    "own parent": ("x: 1\na: ['${a}']", r":2: a.0: .*back to itself"),
    "template": ("a: 1\nb: {{ text }}", r":2: .*needs quotes"),
    "markdown": ("```yaml\na: 1\n```", r":1: .*Remove Markdown"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_file_that_cannot_be_expanded_is_refused_with_a_line(tmp_path, name):
    text, message = TOO_MUCH[name]
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(CurriculumError, match=rf"a\.yaml{message}"):
        read(tmp_path / "a.yaml")


def test_a_chain_of_empty_texts_takes_no_exponential_time(tmp_path):
    (tmp_path / "a.yaml").write_text(chain("''", "${@}${@}", 25, is_reversed=True))
    assert set(read(tmp_path / "a.yaml").values.values()) == {""}


def test_interpolations_within_the_limits_resolve(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "a: {x: 1, y: '${.x}'}\nb: {x: 2, y: '${.x}'}\nc: ['${a}', '${a}', '???', '\\${a}']\n"
        "d: ${oc.decode:'[1, {e:2}]'}\nf: ${oc.dict.values:b}\nkey: b\ng: ${${key}.y}"
    )
    values = read(tmp_path / "a.yaml").values
    assert values["c"] == [{"x": 1, "y": 1}, {"x": 1, "y": 1}, "???", "${a}"]
    assert [values[key] for key in "dfg"] == [[1, {"e": 2}], [2, 2], 2]


@pytest.mark.parametrize("key", ["save_folder", "cache_dir", "run_name"])
def test_a_nul_in_a_path_is_refused_with_its_line(tmp_path, key):
    file = write(tmp_path, stage("a", "1ba"), **{key: "runs\0"})
    assert f"a.yaml:{line_of(file, key)}: {key}: 'runs\\x00' holds a NUL" in command("plan", file).output


def test_a_nul_in_a_path_of_a_component_is_refused_with_its_line(tmp_path):
    file = write(tmp_path, stage("a", "1ba"), loggers={"file": {"filename": "log\0"}})
    assert f"a.yaml:{line_of(file, 'filename')}: loggers.file.filename: " in command("plan", file).output


@pytest.mark.parametrize("path", ["new/" + "x" * 256, "x/" * 3000, f"{__file__}/run", "~no such user/run"], ids=len)
def test_an_impossible_path_is_refused(path):
    with pytest.raises(ValidationError, match=r"more than 255|cannot be written|unknown user"):
        TypeAdapter(Location).validate_python(path)


@pytest.mark.parametrize("path", ["runs/{run_name}", "~/runs", "s3://bucket/" + "x" * 256], ids=len)
def test_a_possible_path_stays_as_it_is(path):
    assert TypeAdapter(Location).validate_python(path) == path


@pytest.mark.parametrize("verb", ["plan", "run"])
def test_escapes_in_names_are_shown_as_text(tmp_path, verb):
    datasets = {f"d{ESCAPES}": BASE["datasets"]["a"]}
    keys = {"datasets": datasets, "eval_datasets": list(datasets), "progress_bar": True}
    file = write(tmp_path, stage(f"d{ESCAPES}", "1ba", name=f"s{ESCAPES}"), **keys)
    output = command(verb, file, f'save_folder="{tmp_path}/{SPELT_OUT}"').output
    assert f"s{SPELT_OUT}" in output
    assert not set(output) & set("\x1b\x07\x9b")


def test_escapes_in_a_mistake_are_shown_as_text(tmp_path):
    output = command("plan", write(tmp_path, stage("a", "1ba"), **{ESCAPES: 1})).output
    assert f": {SPELT_OUT}: unknown key" in output


def test_escapes_in_logs_warnings_and_other_errors_are_shown_as_text(caplog, monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    with caplog.at_level(logging.INFO):
        log_info(f"café\n{ESCAPES}")
    assert caplog.messages == [f"café\n{SPELT_OUT}"]
    for kind in (click.UsageError, RuntimeError):
        with pytest.raises(kind) as caught, plain_messages():
            raise kind(ESCAPES)
        assert str(caught.value) == SPELT_OUT
    assert warnings.formatwarning(ESCAPES, UserWarning, "", 0) == f"Warning: {SPELT_OUT}\n"


@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
def test_an_optimizer_takes_quoted_numbers(tmp_path, monkeypatch, name):
    monkeypatch.setenv("RATE", "0.01")
    optimizer = {"name": name, "lr": "${oc.env:RATE}", "betas": ["0.8", "9e-1"], "weight_decay": "0"}
    source, curriculum = load(write(tmp_path, stage("a", "1ba"), optimizer=optimizer))
    built = build(source, ("optimizer",), "optimizer", curriculum.optimizer, torch.nn.Linear(1, 1).parameters())
    assert [built.defaults["lr"], *built.defaults["betas"], built.defaults["weight_decay"]] == [0.01, 0.8, 0.9, 0]


def ours(
    template: str,
    add_tokens: Sequence[str],
    columns: dict[str, str] | None,
    options: dict[str, Any],
    hidden: Sequence[int],
    weights: dict[str, float],
    bare,
    rate=0.1,
    label="a",
): ...


def coerced(factory, name, value):
    return _coerce(name, value, inspect.signature(factory).parameters.get(name))


@pytest.mark.parametrize(
    ("factory", "name", "typed", "meant"),
    [
        (ours, "hidden", ["8", "1e3", 1e3, "-1"], [8, 1000, 1000, -1]),
        (ours, "weights", {"1": "0.5"}, {"1": 0.5}),
        (ours, "bare", "3", 3),
        (ours, "rate", "1e-3", 0.001),
        (torch.optim.Adafactor, "eps", [None, "1e-3"], [None, 0.001]),
        (torch.optim.SGD, "nesterov", "no", False),
        (StochasticDepth, "drop_warmup", "0.5", 0.5),
        (EarlyStopper, "patience", "3", 3),
        (EarlyStopper, "patience", "3 epochs", "3ep"),
        (EMA, "half_life", "1k steps", "1000ba"),
        (EMA, "update_interval", "2 steps", "2ba"),
        (SWA, "swa_start", "2 epochs", "2ep"),
        (Freeze, "patterns", {"0": "2 epochs", "1": "3"}, {"0": "2ep", "1": 3}),
    ],
)
def test_a_number_or_a_time_is_converted(factory, name, typed, meant):
    assert repr(coerced(factory, name, typed)) == repr(meant)


@pytest.mark.parametrize("text", ["007", "10 steps", "no"])
def test_text_stays_as_it_is(text):
    given = {"template": text, "add_tokens": [text], "columns": {"a": text}, "options": {"a": text}, "label": text}
    for name, value in {**given, "passed_on": text}.items():
        assert coerced(ours, name, value) == value
    assert coerced(Freeze, "patterns", [text]) == [text]
    assert coerced(WandBLogger, "name", text) == text


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [("lr", "0,01", "must be a number"), ("betas", ["a", 1], "must be a number"), ("betas", "(0.9, 0.95)", "a list")],
)
def test_what_is_no_number_is_refused(name, typed, cause):
    with pytest.raises(BadArgument, match=cause):
        coerced(torch.optim.AdamW, name, typed)


def test_numbers_are_found_among_other_values():
    assert as_numbers({"lr": "1e-3", "betas": ["0.9", 1], "x": "auto"}) == {"lr": 0.001, "betas": [0.9, 1], "x": "auto"}
