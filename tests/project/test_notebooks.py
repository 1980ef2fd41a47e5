"""The notebooks, and a trainer under real interrupts. They share one real kernel, as its imports are slow."""

import asyncio
import json
import os

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from tests.installs import ROOT, lean_python

SET_UP = """
import pathlib, time
import composer
from composer.optim import LinearScheduler
from tests import parts

def await_interrupt():
    pathlib.Path("ready").touch()
    while pathlib.Path("ready").exists():
        time.sleep(0.01)

class Pauses(composer.Callback):
    def __init__(self, *steps):
        self.steps = list(steps)

    def after_backward(self, state, logger):
        if self.steps and state.timestamp.batch == self.steps[0]:
            self.steps.pop(0)
            await_interrupt()

def build(folder, *pauses):
    log = parts.Log()
    log.steps = steps
    return parts.trainer(folder, log, Pauses(*pauses), save_interval="100ba")

def fit(trainer, first=0, **options):
    data = parts.loader(first=first, augment=True, **options)
    trainer.fit(train_dataloader=data, duration="2ep", schedulers=LinearScheduler())

def assert_as_if_uninterrupted(trainer, fits=1, **options):
    straight = parts.trainer(None)
    for number in range(fits):
        fit(straight, 100 * number, **options)
    parts.assert_same(parts.weights(trainer), parts.weights(straight))
"""


class Kernel:
    def __init__(self, client, folder):
        self.client, self.ready = client, folder / "ready"

    def run(self, source, interrupts=0, raises=None):
        """Run a cell, and interrupt each of its first ``await_interrupt()``s. Gives the cell's outputs."""
        cell = nbformat.v4.new_code_cell(source)
        run_sync(self._run)(cell, interrupts)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        shown = "\n".join([source, text_of(cell.outputs), *(line for error in errors for line in error.traceback)])
        assert [error.ename for error in errors] == ([raises] if raises else []), shown
        return cell.outputs

    async def _run(self, cell, interrupts):
        self.client.nb.cells = [cell]
        running = asyncio.ensure_future(self.client.async_execute_cell(cell, 0))
        while interrupts and not running.done():
            if self.ready.exists():
                await self.client.km.interrupt_kernel()
                await asyncio.sleep(0.2)  # Two in quick succession count as one key press.
                interrupts -= 1
                if not interrupts:
                    self.ready.unlink()
            await asyncio.sleep(0.01)
        await running
        self.ready.unlink(missing_ok=True)


def text_of(outputs):
    return "".join(output.get("text", "") for output in outputs)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    python = lean_python(folder / "env", "notebooks")  # The notebooks must do with their own extra.
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "env" / "kernel.json").write_text(json.dumps({"argv": command}))

    specs = KernelSpecManager(kernel_dirs=[str(folder)])
    manager = AsyncKernelManager(kernel_name="env", kernel_spec_manager=specs, transport="ipc", ip=str(folder / "ipc"))
    client = NotebookClient(nbformat.v4.new_notebook(), manager, timeout=300, allow_errors=True)
    settings = {"IPYTHONDIR": str(folder / "ipython"), "OMP_NUM_THREADS": "1"}
    with client.setup_kernel(cleanup_kc=True, cwd=str(folder), env=os.environ | settings):
        yield Kernel(client, folder)


@pytest.fixture
def cell(kernel, folder):
    kernel.run(f"{SET_UP}\nsteps, folder = [], pathlib.Path({str(folder)!r})")
    return kernel.run


@pytest.mark.parametrize(
    ("name", "pictures"), [("fault_and_cure", 1), pytest.param("preemption", 0, marks=pytest.mark.slow)]
)
def test_a_notebook_runs_and_its_assertions_hold(kernel, name, pictures):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    kernel.run("%reset -f")
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "Clear the outputs before you commit."
    outputs = [output for cell in cells for output in kernel.run(cell.source)]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert "ResumeWarning" not in text_of(outputs)


def test_an_interrupt_saves_spares_the_workers_and_the_cell_run_again_goes_on(cell):
    cell("trainer = build(folder, 2, 6)")
    training = "fit(trainer, num_workers=1)"
    for saved in (3, 7):
        said = text_of(cell(training, interrupts=1, raises="KeyboardInterrupt"))
        assert f"Batch {saved} is saved. Run the cell again" in said
    cell(training)
    cell("assert steps == list(range(10))\nassert_as_if_uninterrupted(trainer, num_workers=1)")


def test_a_second_interrupt_does_not_wait_and_the_cell_goes_on_from_the_last_save(cell):
    cell("trainer = build(folder, 2, 6)")
    cell("fit(trainer)", interrupts=1, raises="KeyboardInterrupt")
    assert "is saved" not in text_of(cell("fit(trainer)", interrupts=2, raises="KeyboardInterrupt"))
    cell("fit(trainer)")
    cell("assert steps == [*range(7), *range(3, 10)]\nassert_as_if_uninterrupted(trainer)")


def test_a_cell_that_builds_everything_can_be_run_again_beside_its_old_trainers(cell):
    everything = "trainer = build(folder, 12 if not old else -1)\nold.append(trainer)\nfit(trainer)\nfit(trainer, 100)"
    cell("old = []")
    cell(everything, interrupts=1, raises="KeyboardInterrupt")
    for _ in range(2):
        assert "Warning" not in text_of(cell(everything))
        cell("assert steps == list(range(20))\nassert_as_if_uninterrupted(trainer, fits=2)")
    cell("for each in old:\n    each.close()")
    cell("assert [each['status'] for each in parts.records(folder)] == ['stopped', 'finished', 'finished']")


def test_closing_the_old_trainer_leaves_the_new_one_its_interrupts(cell):
    cell("old = build(folder, 2)\nfit(old)", interrupts=1, raises="KeyboardInterrupt")
    said = cell("trainer = build(folder, 6)\nold.close()\nfit(trainer)", interrupts=1, raises="KeyboardInterrupt")
    assert "Batch 7 is saved" in text_of(said)
    cell("fit(trainer)\nassert steps == list(range(10))\nassert_as_if_uninterrupted(trainer)")


def test_an_interrupt_outside_a_fit_ends_its_own_cell_only(cell):
    cell("trainer = build(folder)\nfit(trainer)\nawait_interrupt()", interrupts=1, raises="KeyboardInterrupt")
    cell("fit(trainer, 100)\nassert_as_if_uninterrupted(trainer, fits=2)")


def test_a_cell_of_several_fits_is_refused_on_the_same_trainer(cell):
    cell("trainer = build(folder, 12)")
    both = "trainer.fit(train_dataloader=parts.loader(), duration='2ep', name='{}')\n" * 2
    cell(both.format("first", "second"), interrupts=1, raises="KeyboardInterrupt")
    cell(both.format("first", "second"), raises="SetupChangedError")
    cell("assert steps == list(range(13))")
