"""Run folders of every storage format keep resuming.

``format-N/`` is ``script`` stopped at the end of its ninth step. Never regenerate one: add a folder for each new
format, with ``python -m tests.formats.test_formats``. The script must stay as it is too, so it shares no code.
"""

import shutil
from pathlib import Path

import pytest
import torch
from composer.core import Callback
from composer.models import ComposerClassifier
from composer.optim import LinearScheduler
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from composer_ft import Trainer
from composer_ft.checkpoint.manifest import FORMAT_VERSION
from composer_ft.equality import first_difference
from composer_ft.schedulers import over_run

HERE = Path(__file__).parent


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
@pytest.mark.filterwarnings("ignore:.*change the bits")
def test_a_committed_run_folder_resumes(tmp_path, version):
    folder = shutil.copytree(HERE / f"format-{version}", tmp_path / "run")
    (first_end,) = folder.glob("*/ep1-ba5-rank0.pt")
    saved = torch.load(first_end, weights_only=False)["state"]["model"]["module.weight"]
    resumed, reference = History(), History()

    assert first_difference(script(folder, resumed), saved) is None
    script(tmp_path / "reference", reference)
    # The first steps ran on another processor, so samples and rates can be compared, but not weights.
    assert (resumed.trained, resumed.steps) == (7, reference.steps)


if __name__ == "__main__":
    script(HERE / f"format-{FORMAT_VERSION}", History(stop_at=9))
