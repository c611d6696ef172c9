import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import av

ROOT = Path(__file__).parents[1]


def test_wheel_holds_the_whole_package_and_corrects_outside_the_checkout(recording, private_cache, tmp_path):
    source, site, working_directory = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    working_directory.mkdir()
    (tmp_path / "unjello").symlink_to(private_cache)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data")}
    environment["PYTHONPATH"] = str(site)

    def run_python(*argv):
        process = subprocess.run(
            [sys.executable, *argv], cwd=working_directory, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    shutil.copytree(ROOT / "unjello", source / "unjello", ignore=shutil.ignore_patterns("__pycache__"))
    package_files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_python("-m", "build", "--wheel", "--no-isolation", source)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert package_files <= set(archive.namelist())

    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    assert run_python("-c", "import unjello; print(unjello.__file__)").startswith(str(site))
    assert run_python(site / "bin/unjello", "--version").split() == wheel.name.split("-")[:2]
    run_python(site / "bin/unjello", "correct", recording, "--out", "corrected.mp4")
    with av.open(working_directory / "corrected.mp4") as video:
        assert video.streams.video[0].frames == 5
