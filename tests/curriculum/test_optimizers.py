"""An optimizer's ``param_groups``."""

import pytest
import torch

from composer_ft.testing import Kill, KillTest
from tests.curriculum.chat_models import curriculum, watched
from tests.curriculum.files import as_script, command, line_of, stage

GROUPS = [{"match": ["*.bias", "*norm*"], "weight_decay": 0}, {"match": "*lm_head*", "lr": "0.001"}]
OPTIMIZER = {"name": "decoupled_adamw", "lr": 0.01, "weight_decay": 1e-4, "param_groups": GROUPS}


def test_groups_have_their_settings_and_keep_their_ratios_in_a_stage_with_its_own_rate(tmp_path, llama):
    stages = stage("talks", "1ba"), stage("talks", "1ba", lr=0.1), stage("talks", "1ba")
    watcher = watched(curriculum(tmp_path, llama, *stages, optimizer=OPTIMIZER))
    assert watcher.rates == [pytest.approx([rate, rate, rate / 10]) for rate in (0.01, 0.1, 0.01)]
    groups = watcher.state.optimizers[0].param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(7, 1e-4), (3, 0), (1, 1e-4)]
    assert groups[2]["params"][0] is watcher.state.model.model.get_input_embeddings().weight


@pytest.mark.parametrize("parallelism", [None, {"fsdp2": {}}], ids=["DDP", "FSDP2"])
def test_groups_resume_on_two_ranks_also_in_a_new_optimizer(tmp_path, llama, parallelism):
    stages = stage("talks", "2ba"), stage("talks", "2ba", optimizer=OPTIMIZER | {"param_groups": GROUPS[:1]})
    keys = {"optimizer": OPTIMIZER, "parallelism_config": parallelism, "save_interval": "1ba"}
    test = KillTest(as_script(curriculum(tmp_path, llama, *stages, **keys)), tmp_path, ranks=2, timeout=60)
    assert test.check(Kill("after_forward", 2), Kill("after_forward", 3)).steps == 4


def own_optimizer(parameters, param_groups):
    return torch.optim.SGD(parameters, lr=param_groups)


def test_an_optimizer_of_the_users_keeps_its_own_argument_of_that_name(tmp_path, llama):
    optimizer = {"name": f"{__name__}.own_optimizer", "param_groups": 0.25}
    assert watched(curriculum(tmp_path, llama, stage("talks", "1ba"), optimizer=optimizer)).rates == [[0.25]]


@pytest.mark.parametrize(
    ("groups", "at", "cause"),
    [
        ([{"match": "norm"}], "match", "matches no parameter. Names are like model.model.embed_tokens.weight"),
        ([{"match": "*norm*", "weightdecay": 0}], "param_groups", "Did you mean 'weight_decay'"),
        ([{"match": "*norm*", "lr": "fast"}], "fast", "must be a number"),
        ({"match": "*norm*"}, "param_groups", "takes a list of groups"),
    ],
)
def test_a_wrong_group_is_named_with_its_line(tmp_path, llama, groups, at, cause):
    file = curriculum(tmp_path, llama, stage("talks", "1ba"), optimizer=OPTIMIZER | {"param_groups": groups})
    output = command("plan", file).output
    assert f"a.yaml:{line_of(file, at)}: " in output
    assert cause in output


def test_case_does_not_count_and_a_pattern_that_matches_nothing_is_named(tmp_path, llama):
    optimizer = {"name": "sgd", "lr": 0, "param_groups": [{"match": ["*.bias", "*Norm*"], "lr": 0.5}]}
    file = curriculum(tmp_path, llama, stage("talks", "1ba", lr=0.1), optimizer=optimizer)
    assert "optimizer.param_groups.0: '*.bias' matches no parameter." in command("plan", file).output
    assert watched(file).rates == [[0.1, 0.5]]


def test_the_ratio_is_to_the_optimizers_rate_also_when_every_parameter_is_in_a_group(tmp_path, llama):
    groups = [{"match": "*embed*", "lr": 0.001}, {"match": "*", "weight_decay": 0}]
    optimizer = {"name": "sgd", "lr": 0.1, "param_groups": groups}
    file = curriculum(tmp_path, llama, stage("talks", "1ba", lr=0.05), optimizer=optimizer)
    assert watched(file).rates == [pytest.approx([0.0005, 0.05])]
