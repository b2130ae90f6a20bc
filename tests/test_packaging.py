"""Tests of the built wheel, outside the source tree."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, build_command_line


def test_wheel_contains_all_modules_and_presets_and_runs_train(corpus_path, tmp_path):
    pytest.importorskip("setuptools", minversion="84", reason="needs the [dev] extra")
    source_directory = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    install_directory = tmp_path / "site"
    build_script = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    build_command = [sys.executable, "-c", build_script, tmp_path]
    subprocess.run(build_command, cwd=source_directory, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(install_directory)
        expected_paths = {path.relative_to(ROOT).as_posix() for path in (ROOT / "tf_ptb").rglob("*.py")}
        expected_paths |= {f"tf_ptb/flags/{path.name}" for path in (ROOT / "flags").glob("*.flags")}
        assert expected_paths <= set(wheel.namelist())
    (entry_points,) = install_directory.glob("*.dist-info/entry_points.txt")
    assert "tf-ptb = tf_ptb.__main__:main" in entry_points.read_text()
    shutil.rmtree(source_directory)
    train_command = build_command_line("train", "--model=test", f"--data_path={corpus_path}")
    subprocess.run(train_command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(install_directory)}, check=True)
    assert len(list(tmp_path.glob("runs/test-*/saved_model/saved_model.pb"))) == 1
