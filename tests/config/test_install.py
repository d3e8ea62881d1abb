"""A fresh machine: the first-run install, old Pythons, and the other ways to get the program."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.runner import AGENT, ROOT, finish, needs, posix_only
from support.server import call

PROGRAMS = "Scripts" if sys.platform == "win32" else "bin"
UV = [sys.executable, "-m", "uv"]
SEARCH = call("search", pattern="needle")  # Needs the rignore package.


def use(deskhand, *command):
    deskhand.command = lambda *arguments: [*map(str, command), *arguments]
    deskhand.file("hay.txt", "needle\n")


def python_lacking(folder, *packages):
    """Make a Python that has this one's packages, less some. It is far quicker to fill than an empty one."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(packages):
            (site / entry.name).symlink_to(entry)
    return folder / "bin/python"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr


def searches(deskhand, *flags):
    done = deskhand.run(*flags, "task", script=[SEARCH], timeout=900)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert deskhand.server.results == ["hay.txt:1:needle"]
    return done


def test_a_python_with_no_packages_installs_them_privately_and_does_the_task(deskhand, tmp_path):
    venv.create(python := tmp_path / "python", with_pip=True)
    use(deskhand, python / PROGRAMS / "python", shutil.copy(AGENT, tmp_path))
    before = sorted(python.glob("**/site-packages/*"))
    assert "openai" in searches(deskhand, "--yes").stderr
    assert "openai" not in searches(deskhand).stderr
    assert sorted(python.glob("**/site-packages/*")) == before
    shutil.rmtree(deskhand.home)


def test_a_python_that_has_the_packages_installs_nothing(deskhand):
    deskhand.do()
    assert not (deskhand.home / "packages").exists()


@posix_only
def test_the_install_is_asked_for_once_and_takes_only_what_is_missing(deskhand, tmp_path):
    use(deskhand, python_lacking(tmp_path / "python", "rignore"), AGENT)
    assert deskhand.run("task").returncode == 3
    for answer, status in (("n", 2), ("", 0)):
        assert not (deskhand.home / "packages").exists()
        child = deskhand.terminal("task")
        child.timeout = 600
        child.expect(r"Install rignore privately.*\[Y/n\]")
        child.sendline(answer)
        assert finish(child) == status
    assert [path.name.split("-")[0] for path in deskhand.home.glob("packages/*/*.dist-info")] == ["rignore"]
    searches(deskhand)


@posix_only
def test_an_interrupted_install_and_two_at_once_do_no_harm(deskhand, tmp_path):
    use(deskhand, python_lacking(tmp_path / "python", "rignore"), AGENT)
    for number in (signal.SIGINT, signal.SIGKILL):
        process = deskhand.start("--yes", "task")
        assert any("rignore" in line for line in process.stderr)
        os.killpg(process.pid, number)
        assert process.wait(60) != 0
    both = [deskhand.start("--yes", "task") for _ in range(2)]
    assert [process.communicate(timeout=600)[0] for process in both] == ["done\n"] * 2
    searches(deskhand)


@posix_only
def test_a_failed_install_says_so_and_leaves_nothing(deskhand, tmp_path):
    use(deskhand, python_lacking(tmp_path / "python", "rignore"), AGENT)
    deskhand.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    done = deskhand.run("--yes", "task")
    assert done.returncode == 2 and "could not be installed" in done.stderr
    assert list(deskhand.home.glob("packages/*")) == []


def test_a_python_without_pip_gets_one_line_but_help_and_version_work(deskhand, tmp_path):
    venv.create(tmp_path / "python")
    use(deskhand, tmp_path / "python" / PROGRAMS / "python", AGENT)
    done = deskhand.run("--yes", "task")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "pip" in line and "uv run" in line
    assert "--base-url" in deskhand.run("--help").stdout and "deskhand" in deskhand.run("--version").stdout


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.7", "3.8", "3.9", "3.10"])
def test_an_old_python_is_told_which_one_is_needed(deskhand, version):
    pyenv = Path(os.getenv("PYENV_ROOT") or Path.home() / ".pyenv")
    found = filter(None, [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")])
    if not (python := next((one for one in found if subprocess.call([one, "--version"]) == 0), None)):
        pytest.skip(f"needs Python {version}")
    use(deskhand, python, AGENT)
    done = deskhand.run("task")
    assert done.returncode != 0 and "Python 3.11 or later" in done.stderr
    if version not in ("2.7", "3.6", "3.7"):  # Those cannot parse the file, and quote the line that says it.
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@posix_only
def test_a_projects_own_modules_are_never_run_even_by_the_install(deskhand, tmp_path):
    for name in ("json", "random", "openai", "rignore", "pip", "argparse", "typing", "__future__"):
        deskhand.file(f"{name}.py", "open('shadowed', 'w')\n")
    shutil.copy(AGENT, deskhand.project)
    use(deskhand, python_lacking(tmp_path / "python", "rignore"), "agent.py")
    searches(deskhand, "--yes")
    assert not (deskhand.project / "shadowed").exists()


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    for name in ("agent.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_as_deskhand_and_runs_outside_the_checkout(deskhand, tmp_path, source, way):
    if way == "wheel":
        run(*UV, "build", "--python", sys.executable, source)  # By way of the source distribution.
        package = shutil.copy(next(source.glob("dist/*.whl")), tmp_path)
    else:
        needs("git")
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *words, cwd=source)
        package = f"git+{source.as_uri()}"
    venv.create(python := tmp_path / "python")
    run(*UV, "pip", "install", "--python", python, package, cwd=tmp_path)
    source.rename(tmp_path / "gone")
    use(deskhand, python / PROGRAMS / "deskhand")
    searches(deskhand)
    assert not (deskhand.home / "packages").exists()


def test_uv_run_works(deskhand, tmp_path):
    use(deskhand, *UV, "run", "--python", sys.executable, shutil.copy(AGENT, tmp_path))
    searches(deskhand)
    assert not (deskhand.home / "packages").exists()
