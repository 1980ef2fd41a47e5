"""The manual's reference of the commands is made from their help."""

import click
import pytest

from composer_ft.cli import main


@pytest.mark.parametrize("name", main.commands)
def test_every_command_and_flag_has_help(name):
    command = main.commands[name]
    assert command.help
    assert [option.name for option in command.params if isinstance(option, click.Option) and not option.help] == []
