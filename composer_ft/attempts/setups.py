"""Tabulate how the set-ups of several runs differ, by the configurations that their own fits have recorded."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from composer_ft.attempts.family import Member
from composer_ft.attempts.history import History
from composer_ft.attempts.text import Table
from composer_ft.ledger.config_diff import ATTRIBUTE, BITWISE, FINGERPRINT, OF_ALL_RANKS, Config

Fit = tuple[str, dict[str, str]]
"""A fit's name, and its settings as texts by label."""
Setting = tuple[tuple[str, str | None], ...]
"""Each fit's name, and its value of one setting. None where the fit has no such label."""

_IN_THE_FILE = " in the file"
_MODEL = "model."
_DATASET = "dataset "
_FILE_LABELS = ("seed", "global batch size", "max_seq_len", "the stage's max_seq_len", "tokenizer", "freeze", "loss")
"""These and ``_ALSO_SHOWN`` stand beside a curriculum's own words. Its other labels follow from those words."""
_ALSO_SHOWN = ("early_stop", "edition", "world size", "microbatch size", "precision", "device", "rank_invariant")
_NOISE = (FINGERPRINT, ATTRIBUTE, OF_ALL_RANKS, "tensors in each group")
_ORDER = ("name", "data", "duration", "lr", "scheduler", "optimizer", "batch_size", "algorithms", "model")
_MOST_LINES = 8
_NOT_SET = "not set"


def differences(members: Sequence[Member]) -> Table:
    """List the settings that differ. Details such as fingerprints show only between runs that nothing else parts."""
    configs = [_configs(member.history) for member in members]
    has_files = all(f"data{_IN_THE_FILE}" in config.get("data", {}) for fits in configs for _, config in fits)
    main = _settings([[(name, _texts(config, has_files, False)) for name, config in fits] for fits in configs])
    details = _settings([[(name, _texts(config, has_files, True)) for name, config in fits] for fits in configs])
    pairs = list(itertools.combinations([index for index, fits in enumerate(configs) if fits], 2))

    def parts(settings: Sequence[Setting], pair: tuple[int, int]) -> bool:
        return _differ(settings[pair[0]], settings[pair[1]])

    shown = {label: settings for label, settings in main.items() if any(parts(settings, pair) for pair in pairs)}
    alike = [pair for pair in pairs if not any(parts(shown[label], pair) for label in shown.keys() - {"name"})]
    shown |= {label: settings for label, settings in details.items() if any(parts(settings, pair) for pair in alike)}
    names = "stages" if has_files else "fits"
    rows = [(names if label == "name" else label, *map(_cell, settings)) for label, settings in shown.items()]
    if any(changes := [_changes(member.history) for member in members]):
        rows.append(("changed on the way", *changes))
    return Table("How the set-ups differ", ("", *(member.title for member in members)), rows)


def _configs(history: History) -> list[tuple[str, Config]]:
    """Return the name and the configuration of each of a run's own fits, with one that no checkpoint has yet."""
    ledger = history.ledger
    own = list(enumerate(ledger.records))[ledger.inherited :]
    configs = [(record.name or record.title(index), record.setup) for index, record in own]
    last = next((attempt for attempt in reversed(history.summary.attempts) if attempt.setup), None)
    is_between_fits = not own or own[-1][1].finished
    if last and isinstance(last.setup, dict) and is_between_fits and (last.last_step or 0) > history.summary.saved_step:
        name = last.setup.get("name", {}).get("name") or str(last.fit)
        configs += [(name, last.setup)] if name not in dict(configs) else []
    return configs


def _texts(config: Config, has_files: bool, details: bool) -> dict[str, str]:
    """Write either a configuration's main settings or its ``details`` as texts."""
    texts: dict[str, str] = {}
    for key in dict.fromkeys([*_ORDER, *config]):
        for label, value in config.get(key, {}).items():
            if _is_main(key, label, has_files) == details:
                continue
            if label == "model" and (arguments := _json_object(value)) is not None:
                texts |= {_MODEL + name: _text(argument) for name, argument in arguments.items()}
            elif key in ("scheduler", "algorithms") and "." in label and _has_twin(label, config[key]):
                continue
            else:
                # Without a scheduler, a fit has no base learning rate beside its first one.
                texts.setdefault(label.removeprefix("base ") if key == "lr" else label, _text(value))
    return {label.removesuffix(_IN_THE_FILE) if has_files and not details else label: texts[label] for label in texts}


def _is_main(key: str, label: str, has_files: bool) -> bool:
    if label in ("name", "model", *_FILE_LABELS, *_ALSO_SHOWN):
        return True
    if key == BITWISE or label.endswith(_NOISE):
        return False
    is_a_dataset = label.startswith(_DATASET) and label != "dataset length"
    return label.endswith(_IN_THE_FILE) or is_a_dataset or not has_files


def _has_twin(label: str, labels: dict[str, Any]) -> bool:
    """Whether an argument such as ``StepLR.gamma`` is also there as ``StepLR gamma``."""
    return label.replace(".", " ", 1) in labels


def _json_object(value: Any) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(value))
    return None


def _text(value: Any) -> str:
    """Write a value as a YAML file would have it. A curriculum's values are JSON, after a component's name."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _NOT_SET if text in ("null", "[]") else re.sub(r'(?<=[{ ])"(\w+)": ', r"\1: ", text.replace(" {}", ""))


def _settings(runs: Sequence[Sequence[Fit]]) -> dict[str, list[Setting]]:
    """Turn each run's fits into each label's setting in each run."""
    labels = dict.fromkeys(label for fits in runs for _, texts in fits for label in texts)

    def value(label: str, texts: dict[str, str]) -> str | None:
        has_model = label.startswith(_MODEL) and f"{_MODEL}name" in texts
        return texts.get(label, _NOT_SET if has_model else None)

    return {label: [tuple((name, value(label, texts)) for name, texts in fits) for fits in runs] for label in labels}


def _differ(one: Setting, other: Setting) -> bool:
    """A label that a run lacks is no difference: it is of an unused dataset, or of a later release."""
    first, second = ([value for _, value in setting if value is not None] for setting in (one, other))
    return bool(first and second) and first != second and len({*first, *second}) > 1


def _cell(setting: Setting) -> str:
    """Write one value if all fits have it, and otherwise a line for each stretch of fits."""
    known = [(name, _rounded(value)) for name, value in setting if value is not None]
    if len({value for _, value in known}) <= 1:
        return known[0][1] if known else ""
    lines = []
    for value, group in itertools.groupby(known, key=lambda fit: fit[1]):
        names = [name for name, _ in group]
        stretch = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        lines.append(value if value == stretch else f"{stretch}: {value}")
    return _last_lines(lines)


def _rounded(text: str) -> str:
    """Shorten the shares of a mixture, which are recorded with nine digits."""
    return re.sub(r"(?<= )0\.\d{9,}(?=,| to |$)", lambda share: f"{float(share[0]):.4g}", text)


def _changes(history: History) -> str:
    """List what ``allow_changes`` has let through. The other rows have only the values after that."""
    lines = [
        f"{change['label']}: {_text(change['saved'])} → {_text(change['now'])} "
        f"at step {record.run_start.batch + change['batch'] - record.start.batch:,}"
        for record in history.ledger.own_records
        for change in record.accepted_changes
        if _is_main(change["key"], change["label"], f"data{_IN_THE_FILE}" in record.setup.get("data", {}))
    ]
    return _last_lines([line.replace(_IN_THE_FILE, "", 1) for line in lines])


def _last_lines(lines: list[str]) -> str:
    earlier = [f"({len(lines) - _MOST_LINES:,} earlier)"] if len(lines) > _MOST_LINES else []
    return "\n".join(earlier + lines[-_MOST_LINES:])
