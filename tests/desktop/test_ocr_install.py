"""OCR is installed privately at its first need, and shares the OpenCV and numpy that are there."""

import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.person import look

OCRS_OWN = ("rapidocr", "onnxruntime", "omegaconf", "antlr4", "pyclipper", "shapely", "colorlog")


def python_lacking(folder, *packages):
    """Make a Python that has this one's packages, less some."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith(packages):
            (site / entry.name).symlink_to(entry)
    return str(folder / "bin/python")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_ocr_is_installed_at_its_first_need_with_no_second_opencv_or_numpy(deskhand, desktop, tmp_path, installer):
    lacking = *OCRS_OWN, *(["pip"] if installer == "uv" else [])
    python, usual = python_lacking(tmp_path / "python", *lacking), deskhand.command
    deskhand.command = lambda *arguments: [python, *usual(*arguments)[1:]]
    deskhand.env |= desktop.variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with_tree, without = desktop.form("gtk3", ["button:Save"]), desktop.form("tk", ["label:Total 12"])
    flags = "--yes", "--window", "Form"

    deskhand.do(look(with_tree), flags=flags)
    assert not (deskhand.home / "packages").exists()
    done = deskhand.run(*flags, "read it", script=[look(without)], timeout=900)
    assert done.returncode == 0 and '"Total 12"' in deskhand.server.results[0], done.stderr
    installed = [path.name.lower() for path in deskhand.home.glob("packages/*/*")]
    assert "rapidocr" in installed and not [name for name in installed if name.startswith(("cv2", "opencv", "numpy"))]
    assert "install OCR" not in deskhand.run(*flags, "read it", script=[look(without)]).stderr
