"""Moving between Composer's checkpoints and ours."""

import os

import pytest
from composer.optim import LinearScheduler

from composer_ft import CheckpointError, ResumeError, ResumeWarning
from tests import parts
from tests.parts import Log, assert_same, crash


def one_fit(folder, log, **options):
    options = {"save_interval": "1ep", "max_duration": "4ep", "schedulers": LinearScheduler(), **options}
    trainer = parts.trainer(folder, log, train_dataloader=parts.loader(), **options)
    trainer.fit()
    return parts.weights(trainer)


def test_a_run_of_one_fit_is_taken_over_and_composers_files_stay(folder):
    crash(one_fit, folder, after=12, kind="plain")
    theirs = {path: path.read_bytes() for path in folder.glob("ep*.pt")}
    assert crash(one_fit, folder, after=1, seed=None).steps == [10]
    assert_same(one_fit(folder, Log(), save_num_checkpoints_to_keep=1), one_fit(None, Log()))
    assert {path: path.read_bytes() for path in folder.glob("ep*.pt") if not path.is_symlink()} == theirs


def test_a_half_written_file_of_composers_does_not_block_the_takeover(folder):
    crash(one_fit, folder, after=12, kind="plain")
    os.truncate(folder / "ep2-ba10-rank0.pt", 3000)
    log = Log()
    with pytest.warns(ResumeWarning, match=r"Falling back to .*ep1-ba5"):
        assert_same(one_fit(folder, log), one_fit(None, Log()))
    assert log.steps[0] == 5


def test_composers_files_that_cannot_be_resumed_are_not_a_fresh_run(folder):
    crash(one_fit, folder, after=7, kind="plain", save_weights_only=True)
    with pytest.raises(CheckpointError, match="holds no optimizer"):
        one_fit(folder, Log())


def test_without_a_ledger_or_a_length_the_refusal_says_how_to_state_it(folder):
    crash(one_fit, folder, after=7, kind="plain")
    with pytest.raises(ResumeError, match=r"(?s)epoch 1, batch 5.*max_duration="):
        parts.trainer(folder)


@pytest.mark.parametrize(("after", "resumes_at"), [(6, 5), (9, 8), (14, 12)])
@pytest.mark.filterwarnings("ignore:The checkpoint does not hold this epoch's order")
def test_a_run_with_a_tracker_is_taken_over_with_its_ledger(folder, after, resumes_at):
    def script(folder, log, kind):
        trainer = parts.trainer(folder, log, kind=kind)
        for first, duration in [(0, "5ba"), (100, "7ba"), (200, "1ep")]:
            data = parts.loader(first=first, shuffle=False)
            trainer.fit(train_dataloader=data, duration=duration, schedulers=LinearScheduler())
        return list(zip(log.batches, log.rates, strict=True))

    crash(script, folder, after=after, kind="stock")
    assert script(folder, Log(), "ours") == script(None, Log(), "ours")[resumes_at:]
    assert script(folder, Log(), "ours") == []


def test_composer_loads_our_checkpoints(folder):
    crash(one_fit, folder, after=12)
    theirs = one_fit(None, Log(), kind="plain", load_path=str(folder / "latest-rank0.pt"))
    assert_same(theirs, one_fit(None, Log(), kind="plain"))


@pytest.mark.filterwarnings("ignore:.*allowed changes")
def test_a_takeover_checks_the_rate_and_finds_files_of_other_names(folder):
    crash(one_fit, folder, after=7, kind="plain", save_filename="{batch}.pt", save_latest_filename="newest.pt")
    with pytest.raises(ResumeError, match="learning rate"):
        one_fit(folder, Log(), lr=0.01)
    log = Log()
    one_fit(folder, log, lr=0.01, allow_changes=["lr"])
    assert (log.steps[0], log.rates[1]) == (5, 0.01 * 0.75)
