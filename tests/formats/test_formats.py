"""Run folders of every storage format keep resuming.

``format-N/`` is ``script`` stopped at the end of its ninth step. Never regenerate one: add a folder for each new
format, with ``python -m tests.formats.test_formats``. The script must stay as it is too, so it shares no code.
``format-N-sharded/`` is the same on two ranks under FSDP2, stopped by SIGTERM within an evaluation.
"""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from composer.core import Callback
from composer.models import ComposerClassifier
from composer.optim import LinearScheduler
from composer.utils.parallelism import FSDP2Config
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from composer_ft import Trainer
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_run
from composer_ft.storage.manifest import FORMAT_VERSION
from composer_ft.torch_utils.equality import first_difference
from tests.ranks import exit_codes

HERE = Path(__file__).parent
pytestmark = pytest.mark.quick


class History(Callback):
    def __init__(self, stop_at=None):
        self.steps, self.stop_at, self.trained = [], stop_at, 0

    def batch_end(self, state, logger):
        self.steps.append((state.batch[0][:, 0].tolist(), state.optimizers[0].param_groups[0]["lr"]))
        self.trained += 1
        if len(self.steps) == self.stop_at:
            raise SystemExit

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def loader(first):
    ids = torch.arange(first, first + 10)
    return DataLoader(TensorDataset(torch.stack([ids, ids % 2], dim=1).float(), ids % 2), batch_size=2, shuffle=True)


def script(folder, history):
    torch.manual_seed(0)
    model = ComposerClassifier(torch.nn.Linear(2, 2), num_classes=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    trainer = Trainer(
        model=model,
        optimizers=optimizer,
        callbacks=[history],
        run_name="pinned",
        seed=3,
        save_folder=folder,
        save_interval="4ba",
        save_latest_filename=None,
        save_num_checkpoints_to_keep=1,
        autoresume=True,
        total_duration="15ba",
        progress_bar=False,
    )
    trainer.fit(name="first", train_dataloader=loader(0), duration="1ep", schedulers=StepLR(optimizer, 1))
    after_first = model.module.weight.detach().clone()
    trainer.fit(name="second", train_dataloader=loader(10), duration="2ep", schedulers=over_run(LinearScheduler()))
    return after_first


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.filterwarnings("ignore:.*differ bitwise")
def test_a_committed_run_folder_resumes(tmp_path, version):
    folder = shutil.copytree(HERE / f"format-{version}", tmp_path / "run")
    (first_end,) = folder.glob("*/ep1-ba5-rank0.pt")
    saved = torch.load(first_end, weights_only=False)["state"]["model"]["module.weight"]
    resumed, reference = History(), History()

    assert first_difference(script(folder, resumed), saved) is None
    script(tmp_path / "reference", reference)
    # The first steps ran on another processor, so samples and rates can be compared, but not weights.
    assert (resumed.trained, resumed.steps) == (7, reference.steps)


class Evaluations(Callback):
    def __init__(self, stops):
        self.stops, self.ended_at = stops, []

    def eval_batch_end(self, state, logger):
        if self.stops:
            os.kill(os.getpid(), signal.SIGTERM)

    def eval_end(self, state, logger):
        self.ended_at.append(int(state.timestamp.batch))


def sharded_script(folder, stops=False, sharded=True):
    torch.manual_seed(0)
    model, evaluations = ComposerClassifier(torch.nn.Linear(2, 3), num_classes=3), Evaluations(stops)
    data = loader(0).dataset
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.Adam(model.parameters(), lr=0.01),
        callbacks=[evaluations],
        run_name="pinned",
        seed=3,
        save_folder=folder,
        save_latest_filename=None,
        autoresume=True,
        progress_bar=False,
        eval_dataloader=ResumableLoader(data, 2),
        eval_interval="3ba",
        precision="fp32",
        parallelism_config={"fsdp": FSDP2Config()} if sharded else None,
    )
    trainer.fit(train_dataloader=ResumableLoader(data, 2, shuffle=True), duration="1ep")
    return evaluations.ended_at, model.state_dict()


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.filterwarnings("ignore:.*differ bitwise")
def test_a_committed_sharded_folder_resumes_with_its_evaluation(tmp_path, version):
    folder = shutil.copytree(HERE / f"format-{version}-sharded", tmp_path / "run")
    resumed, reference = (sharded_script(place, sharded=False) for place in (folder, tmp_path / "reference"))
    assert resumed[0] == reference[0] == [3, 5]
    torch.testing.assert_close(resumed[1], reference[1])  # Other ranks on another processor round differently.


if __name__ == "__main__":
    exit_codes(1, lambda: script(HERE / f"format-{FORMAT_VERSION}", History(stop_at=9)))
    exit_codes(2, lambda: sharded_script(HERE / f"format-{FORMAT_VERSION}-sharded", stops=True))
    for written in (HERE / f"format-{FORMAT_VERSION}{kind}" for kind in ("", "-sharded")):
        shutil.rmtree(written / "attempts")  # These two name the machine.
        for path in written.iterdir():
            if path.is_symlink() or path.name == "lock":
                path.unlink()
