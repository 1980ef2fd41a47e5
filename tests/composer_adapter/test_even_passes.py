"""Under FSDP each pass is a collective, also where the ranks' shares have unequal numbers of microbatches."""

import pytest
import torch
from composer.core import Callback, Evaluator
from torch.utils.data import DataLoader, IterableDataset

from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.ranks import on_ranks


class Dealt(IterableDataset):
    def __iter__(self):
        return (parts.Numbered()[index] for index in range(torch.distributed.get_rank(), 11, 2))


class AsksTheModel(Callback):
    """As DPO does for its reference."""

    def eval_before_forward(self, state, logger):
        state.model(state.batch)


LOADERS = {"resumable": lambda: ResumableLoader(parts.Numbered(11), 8), "stream": lambda: DataLoader(Dealt(), 4)}


def script(folder, kind, *callbacks, **options):
    net = parts.ComposerClassifier(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3)), num_classes=3)
    trainer = parts.trainer(folder, AsksTheModel(), *callbacks, net=net, optimizer=torch.optim.SGD, lr=0.01, **options)
    scored = Evaluator(label="set", dataloader=LOADERS[kind](), device_eval_microbatch_size=1, subset_num_batches=2)
    trainer.fit(
        train_dataloader=LOADERS[kind](), duration="4ba", device_train_microbatch_size=1, eval_dataloader=scored
    )
    trainer.eval(scored)
    return trainer


@pytest.mark.parametrize("kind", LOADERS)
def test_the_padding_counts_for_nothing(tmp_path, kind):
    def outcome(name, **options):
        torch.manual_seed(0)
        trainer = script(tmp_path / name, kind, **options)
        loss = trainer.state.eval_metrics["set"]["CrossEntropy"]
        counts = int(trainer.state.timestamp.sample), int(loss.total_batches)
        weights = [getattr(p, "full_tensor", p.detach)() for p in trainer.state.model.parameters()]
        trainer.close()
        return counts, weights

    results = on_ranks(2, lambda: (outcome("DDP"), outcome("FSDP", **parts.fsdp2())))
    for ((wanted_counts, wanted), (counts, weights)), scored in zip(results, (6, 5), strict=True):
        assert counts == wanted_counts == (22, scored)
        # The two add the microbatches' gradients in other orders.
        torch.testing.assert_close(weights, wanted)


def test_a_run_with_padding_resumes_exactly(tmp_path):
    def run(folder, probe):
        torch.manual_seed(0)
        script(folder, "resumable", probe, save_interval="1ba", **parts.fsdp2()).close()

    assert KillTest(run, tmp_path, ranks=2, timeout=60).check(Kill("batch_end", 2), Kill("batch_end", 2)).steps == 4
