"""The built wheel, outside the checkout and beside its own requirements only."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.installs import CORE, ROOT, link_installed, needs_of


def output_of(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_files(folder):
    paths = (folder / "composer_ft").rglob("*")
    return {path.relative_to(folder) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def test_the_wheel_is_whole_and_its_starter_learns_with_the_core_install(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    # A copy, as setuptools builds in place and would pack what an earlier build has left there.
    shutil.copytree(ROOT / "composer_ft", source / "composer_ft", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-cache-dir"]
    output_of("-m", "pip", "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, source)
    output_of("-m", "pip", "install", *offline, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert package_files(site) == package_files(ROOT)

    def composer_ft(*arguments):
        settings = {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        # -S hides this environment's packages, and with them the checkout.
        return output_of("-S", site / "bin" / "composer-ft", *arguments, cwd=home, env=os.environ | settings)

    home.mkdir()
    link_installed([each for each in CORE if each.name not in ("mosaicml", "torchmetrics")], site)
    assert not (site / "torch").exists()
    run, status, _ = map(shlex.split, re.findall(r"composer-ft (.*?) +#", composer_ft("init")))

    link_installed(CORE, site)
    assert not (site / "sklearn").exists()
    first, second, third = map(float, re.findall(r"held_out MulticlassAccuracy (\S+)", composer_ft(*run)))
    assert first < second < 0.9 < third
    assert "Finished at step" in composer_ft(*status)


def test_the_route_to_the_newest_torch_is_the_tested_one_and_lacks_nothing():
    def installs(name):
        lines = (ROOT / name).read_text().replace("\\\n", "").splitlines()
        commands = [shlex.split(line.partition("pip install")[2]) for line in lines if "pip install" in line]
        return [words for words in commands if "torchvision" in words or "mosaicml==0.32.1" in words]

    needs, _ = route = installs("docs/install.md")
    assert route == installs("Makefile")
    listed = {canonicalize_name(Requirement(word).name) for word in needs if not word.startswith("-")}
    wanted = {canonicalize_name(each.name) for each in (*CORE, *needs_of(Requirement("mosaicml")))}
    assert wanted - listed == {"mosaicml", "torch-optimizer"}  # Composer never imports the second.
