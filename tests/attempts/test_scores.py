"""Kept scores stay with their own checkpoint, whatever happens to the folder."""

import math

import pytest

from composer_ft.attempts.scores import choose_recipes, keep_scores, kept_scores, read_scores
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from tests import parts
from tests.curriculum.files import command, logged, stage, train, write


def keep_steps(backend, recipe="r"):
    """Give each checkpoint its own step as its score."""
    store = Store(backend)
    for manifest in map(store.manifest, store.numbers()):
        keep_scores(backend, manifest, "a/b", recipe, {"M": manifest.batch})


def steps(backend):
    return [(score.step, score.is_kept) for score in read_scores(backend)]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path, stage("a", "6ba"))


@pytest.fixture
def backend(tmp_path, file):
    logged(file, crash_at=5)
    backend = backend_for(tmp_path / "run")
    keep_steps(backend)
    return backend


def test_scores_outlive_their_checkpoints_and_disturb_no_command(file, backend, tmp_path):
    train(file)
    assert command("prune", backend.location, "--keep", 1).exit_code == 0
    assert steps(backend) == [(2, False), (4, False)]
    assert read_scores(backend)[1].values == {"a/b/M": 4}
    assert command("verify", backend.location).exit_code == 0
    assert command("status", backend.location).exit_code == 0


def test_a_new_run_in_the_folder_has_none_of_the_old_scores(file, backend):
    for path in backend.root.iterdir():
        if path.name != "scores":
            backend.delete(path.name)
    train(file, overrides=["seed=5"])
    assert read_scores(backend) == []
    command("prune", backend.location, "--keep", 1)
    assert read_scores(backend) == []


def test_a_checkpoint_that_a_restart_has_given_up_loses_its_scores(file, backend):
    (backend.root / Store(backend).manifest(2).load_path).write_bytes(b"")
    with pytest.warns(match="Falling back"):
        train(file)
    assert steps(backend) == [(2, True)]


def test_the_steps_that_a_guard_has_rewound_lose_their_scores(tmp_path):
    backend = backend_for(tmp_path / "run")
    guard = {"spike_guard": {"patience": 2, "rewind_interval": 5}}
    file = write(tmp_path, stage("a", "12ba"), algorithms=guard, save_interval="1ba", save_in_background=False)
    train(
        file, parts.Spoils({8, 9}), first := parts.At(8, lambda: first.result or keep_steps(backend) or steps(backend))
    )
    assert first.result == [(step, True) for step in range(1, 8)]
    assert steps(backend) == [(step, True) for step in range(1, 6)]


def test_only_the_chosen_recipe_counts(backend):
    manifest = Store(backend).manifest(2)
    keep_scores(backend, manifest, "a/b", "other", {"M": math.nan, "N": -math.inf})
    choose_recipes(backend, {"a/b": "other"})
    (score,) = read_scores(backend)
    assert math.isnan(score.values["a/b/M"])
    assert score.values["a/b/N"] == -math.inf
    assert len(read_scores(backend, {"a/b": "r"})) == 2
    assert read_scores(backend, {"c": "r"}) == []


def test_an_altered_file_counts_as_missing_and_is_written_again(backend):
    manifest = Store(backend).manifest(1)
    path = min((backend.root / "scores").iterdir())
    path.write_text(path.read_text().replace('"M": 2', '"M": 3'))
    assert kept_scores(backend, manifest, "a/b", "r") is None
    keep_steps(backend)
    assert kept_scores(backend, manifest, "a/b", "r") == {"M": 2}
