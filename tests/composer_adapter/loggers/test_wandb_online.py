"""W&B's real client, online, against a stand-in for its server."""

import signal

import pytest
from composer.core import Callback

from composer_ft.composer_adapter.loggers import guard
from tests import parts
from tests.composer_adapter.loggers.backends import KILLED, LOSS, Kill, Place
from tests.composer_adapter.loggers.servers import WandBServer

SIX = list(range(6))
_QUICK = {"x_disable_stats": True, "x_disable_meta": True, "disable_git": True}


@pytest.fixture
def server(tmp_path):
    return WandBServer(tmp_path / "server")


def start(server, *callbacks, timeout=30, warns=()):
    given = {"wandb": {"init_kwargs": {"settings": _QUICK | {"init_timeout": timeout}}}}
    return Place(server.path.parent, ("wandb",)).start(*callbacks, given=given, before=server.connect, warns=warns)


def test_a_restart_sends_the_rows_that_a_kill_has_kept_from_the_server(server):
    assert start(server, parts.Sends(signal.SIGTERM, "batch_end", 4)) == 75
    (run_id,) = server.ids()
    server.write(run_id, server.lines(run_id)[:2])
    assert start(server) == 0
    assert server.steps(LOSS) == [SIX]


def test_a_deleted_run_is_replaced(server):
    offline = Place(server.path.parent, ("wandb",))
    assert offline.start(Kill(3)) == KILLED
    server.delete(offline.wandb_starts()[0][0])
    assert start(server, timeout=1.5) == 0
    assert server.steps(LOSS) == [SIX[2:]]
    assert server.ids()[0] in (server.path.parent / "run/attempts/loggers.ids").read_text()


def test_a_run_begins_while_the_server_is_down(server, monkeypatch):
    class Recovers(Callback):
        def fit_start(self, state, logger):
            server.status = 200

    monkeypatch.setattr(guard, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(guard, "_FIRST_PAUSE", 0)
    server.status = 503
    assert start(server, Recovers(), timeout=1.5, warns=["WandBLogger failed in init"]) == 0
    assert server.steps(LOSS) == [SIX]


def test_a_key_that_the_server_refuses_ends_a_first_start(server, capfd):
    server.status = 401
    assert start(server) == 1
    assert "CommError: refused" in capfd.readouterr().err
