"""What gets installed, from each form in which the source can arrive."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAPPED = ["workflows", "activities", "workers"]
ADDED = [
    "activities/new/__init__.py",
    "stretto/bundled/new/agents/a.md",
    "stretto/bundled/new/a.toml",
]

pytestmark = pytest.mark.slow


def checkout(folder, links):
    """A copy of the source with a new subpackage and a new bundled project, listed nowhere."""
    for name in ["stretto", *MAPPED]:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, folder)
    for name in ADDED:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    if not links:  # as git writes them where core.symlinks is off
        for name in MAPPED:
            (folder / "stretto" / name).unlink()
            (folder / "stretto" / name).write_text(f"../{name}")
    return folder


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-P", "-c", code], cwd=source, check=True)
    (built,) = (source / "dist").iterdir()
    return built


@pytest.mark.parametrize("through_sdist", [False, True], ids=["checkout", "sdist"])
@pytest.mark.parametrize("links", [True, False], ids=["symlinks", "plain-files"])
def test_the_wheel_holds_every_source_file_and_only_under_stretto(tmp_path, links, through_sdist):
    source = checkout(tmp_path / "source", links)
    expected = {
        path.relative_to(source).as_posix().removeprefix("stretto/")
        for name in ["stretto", *MAPPED]
        for path in (source / name).rglob("*")
        if path.is_file()
    } - set(MAPPED)
    if through_sdist:
        with tarfile.open(build("sdist", source)) as archive:
            archive.extractall(tmp_path / "unpacked", filter="data")
        (source,) = (tmp_path / "unpacked").iterdir()

    with zipfile.ZipFile(build("wheel", source)) as wheel:
        shipped = [name for name in wheel.namelist() if ".dist-info/" not in name]

    assert sorted(shipped) == sorted(f"stretto/{name}" for name in expected)


@pytest.mark.parametrize("links", [True, False], ids=["symlinks", "plain-files"])
def test_an_editable_install_claims_no_bare_names(tmp_path, links):
    source = checkout(tmp_path / "source", links)
    with zipfile.ZipFile(build("editable", source)) as wheel:
        wheel.extractall(tmp_path / "site")
    code = f"""
import importlib.util, site, sys
site.addsitedir({str(tmp_path / "site")!r})
sys.path.append({sysconfig.get_path("purelib")!r})  # the libraries, without their .pth files
import stretto.activities.new
print(stretto.activities.new.__file__)
print([name for name in {MAPPED} if importlib.util.find_spec(name)])
"""
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True)
    found, bare = output.splitlines()
    assert Path(found).samefile(source / "activities/new/__init__.py")
    assert bare == "[]"


def test_an_install_gives_pytest_the_fixture(tmp_path):
    with zipfile.ZipFile(build("wheel", checkout(tmp_path / "source", True))) as wheel:
        wheel.extractall(tmp_path / "site")
    listed = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--fixtures", "-q"],
        cwd=tmp_path / "site",  # which -m puts on the path
        text=True,
    )
    assert "stretto_sandbox" in listed
