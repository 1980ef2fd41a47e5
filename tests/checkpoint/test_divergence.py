"""Weights that are no longer finite never replace a good checkpoint."""

import math

import pytest
import torch
from composer.callbacks import NaNMonitor

from composer_ft import DivergedError, ResumeWarning
from composer_ft.algorithms import SkipBatches
from composer_ft.checkpoint.divergence import DivergenceCheck, Rule, nonfinite
from composer_ft.data import ResumableLoader
from tests import parts
from tests.curriculum import files
from tests.parts import At, Log, Spoils
from tests.ranks import on_ranks


def train(folder, *callbacks, duration="30ba", **options):
    trainer = parts.trainer(folder, *callbacks, **{"save_num_checkpoints_to_keep": 2, **options})
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration=duration)
    return trainer


@pytest.mark.quick
@pytest.mark.parametrize("in_background", [True, False])
def test_a_nan_ends_the_run_and_the_last_good_checkpoints_stay(folder, in_background):
    for _ in range(2):
        with pytest.raises(DivergedError, match=r"(?s)after step 18.*in step 17,.*checkpoint 8 of .* at step 16"):
            train(folder, Spoils({17}), save_in_background=in_background)
        assert parts.saved_steps(folder) == [14, 16]
    assert files.command("verify", folder, "--load").exit_code == 0


def test_it_is_seen_soon_however_rare_the_saves_are(folder):
    with pytest.raises(DivergedError, match="no earlier checkpoint"):
        train(folder, Spoils({3}), log := Log(), save_interval="1000ba", duration="1000ba")
    assert len(log.steps) < 100


def test_nor_does_the_last_step_get_through(folder):
    with pytest.raises(DivergedError, match="after step 5"):
        train(folder, Spoils({5}), duration="5ba")


@pytest.mark.parametrize("sharded", [False, True])
def test_all_ranks_raise_it(folder, sharded):
    def script():
        with pytest.raises(DivergedError) as caught:
            train(folder, Spoils({3}, ranks=[1]), **(parts.fsdp2() if sharded else {}))
        return str(caught.value)

    first, second = on_ranks(2, script)
    assert first == second and "module.0.weight" in first and parts.saved_steps(folder) == [2]


def test_the_save_after_an_error_does_not_delete_the_last_good_checkpoint(folder):
    net = parts.model()
    spoils = At(3, lambda: net.module[0].weight.data.fill_(math.nan))
    with pytest.raises(RuntimeError, match=r"(?s)contains a NaN.*saved nothing"):
        train(folder, spoils, NaNMonitor(), net=net, save_on_exception=True, save_num_checkpoints_to_keep=1)
    assert parts.saved_steps(folder) == [2]


def test_a_nan_monitor_names_its_step_and_lets_a_skipped_one_pass(folder, caplog):
    with pytest.raises(RuntimeError, match="contains a NaN"):
        train(folder, Spoils({4}), NaNMonitor())
    assert "RuntimeError in fit 1, with the clock at 3ba." in caplog.messages
    skips = {"algorithms": SkipBatches("3ba", "4ba"), "allow_changes": ["algorithms"]}
    with pytest.raises(RuntimeError, match="contains a NaN"), pytest.warns(ResumeWarning, match="allowed changes"):
        train(folder, Spoils({4, 9}), NaNMonitor(), **skips)
    assert parts.saved_steps(folder) == [6, 8]


def with_infinities():
    net = parts.model()
    net.register_buffer("mask", torch.zeros(2))
    net.register_buffer("unknown", torch.tensor(math.nan))
    net.register_parameter("forbidden", torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False))
    return net


def test_what_a_model_holds_on_purpose_is_no_fault_at_a_restart_either(folder, tmp_path):
    net = with_infinities()
    with pytest.raises(parts.Crash):
        train(folder, At(1, lambda: net.mask.fill_(math.inf)), Log(crash_at=3), net=net)
    train(folder, net=with_infinities(), duration="30ba")
    assert files.command("verify", folder, "--load").exit_code == 0
    assert files.command("export", folder, tmp_path / "w.safetensors").exit_code == 0


@pytest.mark.parametrize(("name", "value"), [("forbidden", math.nan), ("mask", math.nan), ("module.4.bias", -math.inf)])
def test_any_other_value_is_a_fault_unless_it_is_allowed(tmp_path, name, value):
    def script(folder, **options):
        net = with_infinities()
        train(folder, At(4, lambda: net.state_dict()[name].fill_(value)), net=net, duration="4ba", **options)

    with pytest.raises(DivergedError, match=f"not finite: {name}."):
        script(tmp_path / "refused")
    script(tmp_path / "allowed", allow_nonfinite=f"{name[:-1]}*")


def test_a_nan_that_was_there_from_the_start_is_a_fault_if_the_loss_shows_it(folder):
    net = parts.model()
    net.module[0].weight.data.fill_(math.nan)
    with pytest.raises(DivergedError, match=r"module\.0\.weight"):
        train(folder, net=net)


def test_export_and_verify_see_it_in_a_checkpoint_that_was_never_checked(folder, tmp_path, monkeypatch):
    unchecked = Rule({}, ())
    with monkeypatch.context() as patch:
        patch.setattr(Rule, "offenders", lambda *given: [])
        patch.setattr(DivergenceCheck, "begin_save", lambda *given: unchecked)
        train(folder, Spoils({3}), duration="4ba")
    verified = files.command("verify", folder, "--load")
    assert verified.exit_code == 1 and "1 (step 2" in verified.output and verified.output.count("NOT FINITE") == 1
    exported = files.command("export", folder, tmp_path / "w.safetensors")
    assert exported.exit_code == 1 and "has diverged" in exported.output
    assert not (tmp_path / "w.safetensors").exists()


def test_every_kind_of_tensor_can_be_checked():
    bad = torch.tensor([1, math.nan])
    weights = {
        "large": torch.full((9,), 6e4, dtype=torch.float16),
        "counts": torch.ones(2, dtype=torch.long),
        "lazy": torch.nn.UninitializedParameter(),
        "extra": "text",
        "empty": torch.empty(0),
        "sparse": bad.to_sparse(),
        "narrow": bad.to(torch.float8_e5m2),
        "complex": bad * 1j,
    }
    assert list(nonfinite(weights.items())) == [("sparse", "nan"), ("narrow", "nan"), ("complex", "nan")]
