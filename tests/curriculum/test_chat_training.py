"""Training on conversations and preferences: the loss, packing, the reference, and kills."""

import copy
import math

import pytest
import torch
import transformers
from composer.core import Callback
from composer.models import ComposerModel

from composer_ft import SetupChangedError
from composer_ft.curriculum.components.models import target_logits
from composer_ft.curriculum.components.models.target_logits import Packing
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.chat_models import CHATML, PAIRS, Watcher, curriculum, jsonl, save_model, talk, watched
from tests.curriculum.files import as_script, command, stage, train
from tests.ranks import on_ranks

SGD = {"name": "sgd", "lr": 1.0}
DPO = {"name": "dpo", "beta": 0.5}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.2}


def one_step_by_transformers(folder, batch):
    """The loss and the weights after a step of SGD, with every row in one batch of transformers' own."""
    net = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loss = net(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss
    loss.backward()
    return loss.item(), {f"model.{name}": (p - p.grad).detach() for name, p in net.named_parameters()}


@pytest.mark.older_transformers
@pytest.mark.parametrize(("data", "microbatch"), [("talks", 1), ("talks", 5), ("packed", 1), ("packed", 12)])
def test_the_update_is_that_of_all_target_tokens_however_they_are_split(tmp_path, llama, data, microbatch):
    file = curriculum(tmp_path, llama, stage("talks", "1ep"), optimizer=SGD, global_train_batch_size=12)
    loss, weights = one_step_by_transformers(llama, watched(file).batches[0])
    split = watched(file, f"stages.0.data={data}", f"device_train_microbatch_size={microbatch}")
    assert len(split.batches[0]["input_ids"]) == {"talks": 12, "packed": 7}[data]
    assert split.losses == [pytest.approx(loss, abs=1e-5)]
    torch.testing.assert_close(split.weights, weights, rtol=0, atol=1e-6)


def test_ranks_with_unequal_targets_and_one_without_any(tmp_path, llama):
    file = curriculum(tmp_path, llama, stage("talks", "1ep"), optimizer=SGD, global_train_batch_size=11)
    expected = watched(file).weights

    def script():
        train(file, watcher := Watcher(), overrides=["device_train_microbatch_size=2"])
        return watcher.weights

    torch.testing.assert_close(on_ranks(2, script)[0], expected, rtol=0, atol=1e-6)


def without_targets(rows):
    return [{"input_ids": [5, 6, 7], "labels": [-100] * 3 if row < rows else [5, 6, 7]} for row in range(4)]


@pytest.mark.parametrize("rows", [3, 4])
def test_samples_without_targets_add_nothing(tmp_path, llama, rows):
    sets = {"own": {"name": f"{__name__}.without_targets", "rows": rows}}
    file = curriculum(tmp_path, llama, stage("own", "1ep"), sets=sets, optimizer=SGD)
    whole, split = (watched(file, f"device_train_microbatch_size={size}") for size in (4, 1))
    assert split.losses == pytest.approx(whole.losses)
    assert (split.losses == [0]) == (rows == 4)
    torch.testing.assert_close(split.weights, whole.weights)


KINDS = {
    "gemma3_text": {"sliding_window": 8},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "lfm2": {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 2},
}


@pytest.mark.older_transformers
@pytest.mark.parametrize("kind", KINDS)
def test_packing_changes_no_gradient_whether_or_not_the_model_knows_it(tmp_path, kind, notices):
    folder = save_model(tmp_path / kind, kind, **KINDS[kind])
    file = curriculum(tmp_path, folder, stage("talks", "1ep"), optimizer=SGD, global_train_batch_size=12)
    _, weights = one_step_by_transformers(folder, watched(file).batches[0])
    torch.testing.assert_close(watched(file, "stages.0.data=packed").weights, weights, rtol=0, atol=1e-5)
    if kind in ("bloom", "gemma3_text"):
        assert any("a row of its own" in line for line in notices()) == (kind == "bloom")


@pytest.mark.parametrize("packing", Packing)
def test_each_way_of_packing_gives_the_logits_of_each_sequence_alone(llama, packing):
    net = transformers.AutoModelForCausalLM.from_pretrained(llama)
    ids = torch.tensor([[1, 2, 3, 4, 5, 0], [6, 7, 8, 0, 0, 0]])
    positions = torch.tensor([[0, 1, 0, 1, 2, 0], [0, 1, 2, 0, 0, 0]])
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": ids > 0,
        "labels": ids.where(positions > 0, -100),
    }
    outputs = target_logits.target_logits(net, batch, packing)
    alone = [net(torch.tensor([sequence])).logits[0, :-1] for sequence in ([1, 2], [3, 4, 5], [6, 7, 8])]
    torch.testing.assert_close(outputs["logits"], torch.cat(alone))
    assert outputs["targets"].tolist() == [2, 4, 5, 7, 8]


def log_probabilities(net, batch):
    ids, labels = (batch[key].flatten(0, 1) for key in ("input_ids", "labels"))
    losses = torch.nn.functional.cross_entropy(net(ids).logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return -losses.sum(dim=1).view(-1, 2)


class ChecksTheLoss(Callback):
    """Works out each step's loss of DPO from whole copies of the network."""

    def __init__(self):
        self.pairs = []

    def fit_start(self, state, logger):
        self.reference = copy.deepcopy(state.model.model).eval()

    @torch.no_grad()
    def batch_start(self, state, logger):
        if state.batch["input_ids"].ndim == 3:
            gains = log_probabilities(copy.deepcopy(state.model.model).eval(), state.batch)
            gains -= log_probabilities(self.reference, state.batch)
            self.pairs.append([-torch.nn.functional.logsigmoid(0.5 * (gains[:, 0] - gains[:, 1])).mean().item()])

    def batch_end(self, state, logger):
        if state.batch["input_ids"].ndim == 3:
            self.pairs[-1].append(state.total_loss_dict["loss/train/total"])


@pytest.mark.older_transformers
@pytest.mark.parametrize("model", [{}, {"lora": LORA, "activation_checkpointing": True}], ids=["whole", "LoRA"])
def test_the_reference_is_the_model_at_the_start_of_each_stage(tmp_path, llama, model):
    stages = (
        stage("talks", "2ba"),
        stage("pairs", "3ba", loss=DPO),
        stage("pairs", "2ba", loss=DPO),
        stage("talks", "1ba"),
    )
    file = curriculum(tmp_path, llama, *stages, model=model, device_train_microbatch_size=3)
    train(file, checker := ChecksTheLoss(), watcher := Watcher())
    expected, trained = zip(*checker.pairs, strict=True)
    assert trained == pytest.approx(expected, abs=1e-5)
    assert [loss == pytest.approx(math.log(2), abs=1e-6) for loss in trained] == [True, False, False, True, False]
    rates = {layer.p for layer in watcher.state.model.modules() if isinstance(layer, torch.nn.Dropout)}
    assert rates == ({0.2} if model else set())


def test_under_lora_the_reference_is_only_the_adapters(tmp_path, llama):
    class Counts(Callback):
        def batch_end(self, state, logger):
            twin = state.algorithms[-1]._twin  # noqa: SLF001
            own = {weight.data_ptr() for weight in state.model.parameters()}
            self.copied = [name for name, weight in twin.named_parameters() if weight.data_ptr() not in own]

    train(curriculum(tmp_path, llama, stage("pairs", "1ba", loss="dpo"), model={"lora": LORA}), counts := Counts())
    saved = torch.load(parts.payloads(tmp_path / "run")[-1], weights_only=False)["state"]["algorithms"][0][1]
    assert len(counts.copied) == len(saved["reference"]) == 4
    assert all("lora_" in name for name in (*counts.copied, *saved["reference"]))


def three_stages(place, llama, **keys):
    stages = stage("prose", "2ba", max_seq_len=32), stage("packed", "2ba"), stage("pairs", "3ba", loss=DPO)
    keys = {"eval_datasets": ["talks", "pairs"], "eval_first": True, "save_interval": "1ba", **keys}
    return curriculum(place, llama, *stages, **keys)


@pytest.mark.parametrize("model", [{}, {"lora": LORA, "add_tokens": ["+1?"]}], ids=["whole", "LoRA"])
def test_text_chat_and_dpo_killed_in_each_stage_and_at_each_edge(tmp_path, llama, model):
    test = KillTest(as_script(three_stages(tmp_path, llama, model=model)), tmp_path, timeout=60)
    kills = [Kill("batch_end", 1), Kill("fit_end", 1), Kill("fit_start", 2), Kill("batch_end", 2), Kill("fit_start", 2)]
    assert test.check(*kills, Kill("batch_end", 2), Kill("after_forward", 2), Kill("fit_end", 1)).steps == 7


@pytest.mark.parametrize(
    "keys",
    [{"parallelism_config": {"fsdp2": {}}}, {"rank_invariant": True, "device_train_microbatch_size": 1}],
    ids=["FSDP2", "invariant"],
)
def test_dpo_resumes_on_two_ranks_and_trains_as_on_one(tmp_path, llama, keys):
    file = three_stages(tmp_path, llama, optimizer={"name": "sgd", "lr": 0.1}, precision="fp32", **keys)
    alone = watched(file, "parallelism_config=null")

    def crash():
        raise parts.Crash

    def script():
        train(file, whole := Watcher(), overrides=[f"save_folder={tmp_path / 'whole'}"])
        with pytest.raises(parts.Crash):
            train(file, parts.At(7, crash))
        train(file, resumed := Watcher())
        assert len(resumed.losses) == 1
        parts.assert_same(resumed.weights, whole.weights)
        return whole.weights

    weights = on_ranks(2, script)[0]
    torch.testing.assert_close(weights, alone.weights, rtol=0, atol=0 if "rank_invariant" in keys else 1e-5)


def test_each_set_has_its_own_scores_from_before_the_first_step_on(tmp_path, llama, capsys):
    file = three_stages(tmp_path, llama, model={"lora": LORA})
    train(file, watcher := Watcher())
    language = ["LanguageCrossEntropy", "LanguagePerplexity"]
    assert [(batch, label, sorted(scores)) for batch, label, scores in watcher.scores] == [
        *((batch, *rest) for batch in (0, 2, 4) for rest in (("talks", language), ("pairs", ["PreferenceAccuracy"]))),
        (7, "talks", language),
        (7, "pairs", ["DPOLoss", "PreferenceAccuracy", "RewardAccuracy"]),
    ]
    assert watcher.scores[-1][2]["DPOLoss"] < math.log(2)
    shown = capsys.readouterr().out
    assert shown.startswith(f"Before training, talks LanguageCrossEntropy {watcher.scores[0][2][language[0]]:.4f}")
    train(file, again := Watcher())
    assert (again.scores, capsys.readouterr().out) == ([], shown)
    parts.assert_same(watched(file, "eval_first=false").weights, watcher.weights)


def test_an_evaluation_is_a_mean_over_targets_packed_or_not(tmp_path, llama):
    keys = {"eval_datasets": ["talks", "packed"], "eval_first": True, "global_train_batch_size": 12}
    watcher = watched(curriculum(tmp_path, llama, stage("talks", "1ba"), **keys), "device_eval_batch_size=5")
    first = [scores["LanguageCrossEntropy"] for batch, _, scores in watcher.scores if batch == 0]
    assert first == pytest.approx(watcher.losses * 2)


def test_a_stage_has_its_own_length_and_the_plan_counts_it(tmp_path, llama):
    jsonl(tmp_path / "rows.jsonl", [{"text": "Ten bytes."}] * 90)
    sets = {"stream": {"name": "hf", "data_files": "rows.jsonl", "streaming": True}}
    stages = [stage(data, "1ba", max_seq_len=length) for data in ("prose", "stream") for length in (8, None, 128)]
    file = curriculum(tmp_path, llama, *stages, stage("pairs", "1k tok", loss="dpo"), sets=sets)
    watcher = watched(file)
    assert [batch["input_ids"].shape[1:] for batch in watcher.batches] == [(8,), (96,), (128,)] * 2 + [(2, 96)] * 2
    streamed = torch.cat([batch["input_ids"].flatten() for batch in watcher.batches[3:6]])
    assert watcher.state.model.tokenizer.decode(streamed[:924]) == "<s>Ten bytes.</s>" * 77
    assert f"{int(watcher.state.timestamp.token):,}" in command("plan", file).output.split("in all")[1]
    assert "must be from 2 to 2048" in command("plan", file, "stages.0.max_seq_len=4096").output


@pytest.mark.parametrize("edit", ["stages.0.max_seq_len=32", "stages.0.loss.beta=0.2"])
def test_the_new_keys_of_a_begun_stage_cannot_change(tmp_path, llama, edit):
    train(file := curriculum(tmp_path, llama, stage("pairs", "1ba", loss=DPO)))
    with pytest.raises(SetupChangedError, match=rf"stages\.0\.{edit[9:13]}\w* has changed"):
        train(file, overrides=[edit])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (stage("pairs", "1ba"), "need loss: dpo"),
        (stage({"pairs": 1, "talks": 1}, "1ba", loss="dpo"), "but talks is chat"),
        (stage("pairs", "1ba", loss="ppo"), "unknown value 'ppo'"),
        (stage("pairs", "1ba", loss={"name": "dpo", "betta": 1}), "Did you mean 'beta'"),
    ],
)
def test_a_loss_that_does_not_fit_its_data_is_refused(tmp_path, llama, given, cause):
    assert cause in command("plan", curriculum(tmp_path, llama, given)).output


def test_dpo_can_stop_early_on_its_own_metric(tmp_path, llama):
    jsonl(tmp_path / "few.jsonl", [*PAIRS[:2], {"prompt": talk("?"), "chosen": "it is", "rejected": "no"}])
    stop = {"monitor": "RewardAccuracy", "target": 1, "dataset": "few"}
    sets = {"few": {"name": "preferences", "data_files": "few.jsonl"}}
    stages = stage("talks", "1ba"), stage("pairs", "50ba", loss=DPO, eval_interval="2ba", early_stop=stop)
    best = {"keep_best": 1, "save_num_checkpoints_to_keep": 1, "best_metric": "few/RewardAccuracy", "best_mode": "max"}
    watcher = watched(curriculum(tmp_path, llama, *stages, sets=sets, **best))
    assert len(watcher.losses) < 20
    assert watcher.scores[-1][2]["RewardAccuracy"] == 1


@pytest.mark.parametrize("kind", ["llama", "falcon"])
def test_dpo_turns_off_dropout_that_has_no_layer_and_on_again_after_a_restart(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = save_model(tmp_path / "dropping", kind, attention_dropout=0.5, initializer_range=0.5, **sizes)
    file = curriculum(tmp_path, folder, stage("pairs", "2ba", loss=DPO), stage("talks", "1ba"), save_interval="1ba")
    whole = watched(file)
    assert whole.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert logged_until_a_crash(file, 2) == 2
    train(file, resumed := Watcher())
    parts.assert_same(resumed.weights, whole.weights)
    assert resumed.state.model.config.attention_dropout == 0.5


def logged_until_a_crash(file, step):
    def crash():
        raise parts.Crash

    with pytest.raises(parts.Crash):
        train(file, watcher := Watcher(), parts.At(step, crash))
    return len(watcher.losses)


def test_pairs_that_differ_only_past_the_cut_and_calls_that_the_template_drops_are_named(tmp_path, llama):
    jsonl(
        tmp_path / "late.jsonl", [*PAIRS, {"prompt": talk("?"), "chosen": "a" * 99 + "b", "rejected": "a" * 99 + "c"}]
    )
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {}}]}
    jsonl(tmp_path / "calls.jsonl", [{"messages": [*talk("1+1?"), call]}])
    sets = {
        "late": {"name": "preferences", "data_files": "late.jsonl"},
        "calls": {"name": "chat", "data_files": "calls.jsonl"},
    }
    file = curriculum(tmp_path, llama, stage("late", "1ba", loss=DPO), sets=sets)
    assert "1 of 9 rows are left out, as nothing to train on is within" in command("plan", file).output
    assert "calls.jsonl:1: it has tool calls" in command("plan", file, "eval_datasets=[calls]").output


class OwnModel(ComposerModel):
    def __init__(self, folder):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def forward(self, batch):
        return self.model(batch["input_ids"], labels=batch["labels"])

    def loss(self, outputs, batch):
        return outputs.loss


def test_a_model_of_the_users_gets_conversations_weighed_by_their_targets(tmp_path, llama):
    keys = {"tokenizer": str(llama), "max_seq_len": 96, "optimizer": SGD, "device_train_microbatch_size": 1}
    file = curriculum(tmp_path, llama, stage("talks", "1ba"), **keys)
    watcher = watched(file, f"model={{name: {__name__}.OwnModel, folder: {llama}}}")
    torch.testing.assert_close(watcher.weights, one_step_by_transformers(llama, watcher.batches[0])[1])


def test_what_a_template_leaves_out_is_counted(tmp_path, llama):
    jsonl(tmp_path / "thinks.jsonl", [{"messages": talk("1+1?", answer)} for answer in ("2", "<think>Hm.</think>2")])
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    sets = {"thinks": {"name": "chat", "data_files": "thinks.jsonl", "template": template}}
    output = command("plan", curriculum(tmp_path, llama, stage("thinks", "1ba"), sets=sets)).output
    assert "1 of 2 rows are shortened or reworded by the chat template" in output
    result = [*talk("1+1?", "Hm"), {"role": "tool", "content": "two"}, *talk("", "2")[1:]]
    rows = [
        {"messages": talk("1+1?", "2"), "tools": [{"name": "add"}]},
        {"messages": result},
        {"messages": talk("a", "b")},
    ]
    jsonl(tmp_path / "thinks.jsonl", rows)
    sets["thinks"]["template"] = CHATML.replace("m in messages", "m in messages if m.role != 'tool'")
    output = command("plan", curriculum(tmp_path, llama, stage("thinks", "1ba"), sets=sets)).output
    assert "2 of 3 rows are shortened or reworded" in output


def test_a_classifiers_stream_is_cut_to_each_stages_length(tmp_path, llama):
    jsonl(tmp_path / "rows.jsonl", [{"text": "a" * 200, "label": number % 2} for number in range(12)])
    sets = {"stream": {"name": "hf", "data_files": "rows.jsonl", "streaming": True}}
    stages = [stage("stream", "1ba", max_seq_len=length) for length in (8, 128, None)]
    watcher = watched(curriculum(tmp_path, llama, *stages, sets=sets, model={"name": "hf_classifier", "num_labels": 2}))
    assert list(map(len, watcher.samples()[::4])) == [8, 128, 96]
