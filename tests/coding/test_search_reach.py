"""Search finds what ripgrep finds, wherever the folder is and however the glob is spelt."""

import os
import sys

import pytest
from support.server import call

any_bytes_in_names = pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")


def found(deskhand, *searches):
    """The names of the files that each search finds, not counting what an empty one suggests."""
    results = deskhand.do(*(call("search", pattern="needle", **search) for search in searches))
    hits = [[] if result.startswith("(nothing)") else result.splitlines() for result in results]
    return [sorted(os.path.basename(line.split(":")[0]) for line in lines) for lines in hits]


@pytest.mark.parametrize("rule", ["*", "*.py"])
def test_an_ignore_file_above_the_repository_does_not_count(deskhand, rule):
    deskhand.file("../.gitignore", rule)
    deskhand.repository()
    deskhand.file(".gitignore", "built.py\n")
    for name in ("src/a.py", "src/built.py"):
        deskhand.file(name, "needle\n")
    assert found(deskhand, {}, {"path": "src"}) == [["a.py"], ["a.py"]]


def test_nor_does_one_above_a_folder_that_is_no_repository(deskhand):
    deskhand.file("../.gitignore", "*")
    deskhand.file("a.py", "needle\n")
    assert found(deskhand, {}) == [["a.py"]]


def test_a_glob_may_be_spelt_as_a_path(deskhand):
    for name in ("src/a.py", "src/b.txt", "lib/c.py"):
        deskhand.file(name, "needle\n")
    globs = ["./src/*.py", "src/*.py", "/src/*.py", "./src/**/*.py", "**/src/*.py", "./**/a.py"]
    assert dict(zip(globs, found(deskhand, *({"glob": glob} for glob in globs)))) == {one: ["a.py"] for one in globs}


@any_bytes_in_names
def test_the_working_folders_name_need_not_be_utf_8(deskhand):
    deskhand.project = deskhand.project / os.fsdecode(b"caf\xe9")
    deskhand.file(".gitignore", "built.py\n")
    for name in ("a.py", "built.py", "src/b.py"):
        deskhand.file(name, "needle\n")
    assert found(deskhand, {}, {"path": "src"}) == [["a.py", "b.py"], ["b.py"]]


@any_bytes_in_names
def test_nor_need_the_name_of_a_folder_inside(deskhand):
    deskhand.file(os.fsdecode(b"caf\xe9/deep/a.py"), "needle\n")
    deskhand.file(os.fsdecode(b"caf\xe9/.env"), "needle\n")
    deskhand.file("z.py", "needle\n")
    assert found(deskhand, {}) == [["a.py", "z.py"]]


def test_a_glob_goes_by_whole_names_within_the_folder(deskhand):
    for name in ("main.py", "test_a.py", "tests/helper.py", "src/a.py", "src/data.py"):
        deskhand.file(name, "needle")
    globs = {
        "test*.py": ["test_a.py"],
        "src/**/a.py": ["a.py"],
        "!test*": ["a.py", "data.py", "main.py"],
        "proj*": [],  # The working folder's own name.
        "[!a-s]*.py": ["test_a.py"],
    }
    assert found(deskhand, *({"glob": glob} for glob in globs)) == list(globs.values())


def test_a_bad_glob_is_explained(deskhand):
    assert "Bad glob" in deskhand.do(call("search", pattern="a", glob="*.{js"))[0]
