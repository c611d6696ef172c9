import subprocess
import sys

import pytest

from unjello.core.errors import UnjelloError
from unjello.core.files import check_output_directory, check_output_file, write_atomically


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_output_that_links_to_an_input_is_rejected_despite_overwrite(tmp_path, link):
    (input_path := tmp_path / "events.raw").touch()
    getattr(tmp_path / "rig.toml", link)(input_path)
    with pytest.raises(UnjelloError, match="an input"):
        check_output_file(tmp_path / "rig.toml", True, [None, input_path])


def test_directory_output_may_contain_inputs_but_not_replace_them(tmp_path):
    (frames := tmp_path / "data/frames").mkdir(parents=True)
    check_output_directory(tmp_path, True, [frames])
    for directory, replaced_paths in ((frames, []), (tmp_path, [tmp_path / "data"])):
        with pytest.raises(UnjelloError, match="an input"):
            check_output_directory(directory, True, [frames], replaced_paths)


def test_directory_name_with_a_file_suffix_is_rejected_unless_it_exists(tmp_path):
    for name in ("out", "take.2", "at_0.5", ".hidden", "v1.2_final"):
        check_output_directory(tmp_path / name, False)
    for name in ("out.avi", "out.H5", "out.tar.gz", "out.3gp"):
        with pytest.raises(UnjelloError, match="unsupported suffix"):
            check_output_directory(tmp_path / name, False)
        (tmp_path / name).mkdir()
        check_output_directory(tmp_path / name, False)


def test_output_below_a_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnjelloError, match="not a directory"):
        check_output_file(tmp_path / "file/a/b.mp4", False)


def test_temporary_directory_is_kept_while_its_process_runs_and_removed_after_a_kill(tmp_path):
    code = """
import pathlib, sys
from unjello.core.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as path:
    path.touch()
    input("ready\\n")
"""
    (tmp_path / ".unjello-settings").mkdir()
    argv = [sys.executable, "-c", code, tmp_path / "partial"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with write_atomically(tmp_path / "first") as path:
            path.touch()
        assert list(tmp_path.glob(".*/partial"))
        process.kill()
        process.wait()
    with write_atomically(tmp_path / "second") as path:
        path.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".unjello-settings", "first", "second"]
