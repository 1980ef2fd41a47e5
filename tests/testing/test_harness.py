"""What KillTest and the drill share: the runner, the recorder and the digest."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm.auto import tqdm

from composer_ft.testing.harness.digests import digest
from composer_ft.testing.harness.job import Job
from composer_ft.testing.harness.recorder import KillPoint, read_journal
from composer_ft.testing.harness.runner import Runner


def counts(recorder):
    for number in range(4):
        recorder.write("number", number)
        recorder.reach(number)


def test_each_launch_is_killed_at_its_first_due_moment_and_the_last_one_ends(tmp_path):
    kills = [KillPoint("early", frozenset([1, 3])), KillPoint("late", frozenset([2]))]
    launches = list(Runner(1, 60, connects_ranks=False).run(counts, tmp_path, kills))
    assert [launch.codes for launch in launches] == [[-signal.SIGKILL], [-signal.SIGKILL], [0]]
    assert [launch.recorded("number") for launch in launches] == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]
    assert [launch.recorded("killed") for launch in launches] == [[1], [2], []]


def test_a_fork_that_is_killed_while_it_draws_a_progress_bar_blocks_no_later_one():
    def killed_while_drawing(rank):
        with tqdm.get_lock():
            os.kill(os.getpid(), signal.SIGKILL)

    tqdm(disable=True).close()
    with Job(killed_while_drawing, 1, None, None) as job:
        assert job.wait(30) == [-signal.SIGKILL]
    with Job(lambda rank: tqdm(total=1).close(), 1, None, None) as job:
        assert job.wait(30) == [0]


def test_a_kill_of_one_rank_leaves_the_other_its_grace(tmp_path):
    def main(recorder):
        counts(recorder)
        if os.environ["RANK"] == "0":
            time.sleep(600)

    runner = Runner(2, 600, connects_ranks=False, grace=0.2)
    launch = next(runner.run(main, tmp_path, [KillPoint("one rank", frozenset([1]), rank=1)]))
    assert launch.codes == [None, -signal.SIGKILL]


def test_a_journal_is_read_up_to_a_torn_line(tmp_path):
    (tmp_path / "journal").write_text('["step", 1]\n["step", 2]\n["ste')
    assert read_journal(tmp_path / "journal") == {"step": [1, 2]}


def test_an_opaque_object_counts_only_by_its_repr():
    assert digest([Path("a")]) == digest([Path("b")])
    assert digest([Path("a")], uses_repr=True) != digest([Path("b")], uses_repr=True)


def test_a_tensor_within_a_record_counts_whole():
    @dataclass
    class Batch:
        inputs: torch.Tensor

    changed = torch.zeros(5000).index_fill(0, torch.tensor([2500]), 1)
    assert digest(Batch(torch.zeros(5000)), uses_repr=True) != digest(Batch(changed), uses_repr=True)
