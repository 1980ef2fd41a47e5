"""``python -m composer_ft``, which is how launchers start the command."""

from composer_ft.cli import main

if __name__ == "__main__":
    main(prog_name="composer-ft")
