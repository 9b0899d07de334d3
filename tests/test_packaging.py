"""The wheel holds the whole package, and nothing of the checkout beside it."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_module_and_data_file_and_no_workbench(tmp_path):
    for folder in ("blrinfer", "kernels", "workbench"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "results", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {file.relative_to(tmp_path).as_posix() for file in tmp_path.glob("blrinfer/**/*") if file.is_file()}
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    built = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        entry_points = wheel.read(next(name for name in wheel.namelist() if name.endswith("entry_points.txt"))).decode()
    assert "blrinfer = blrinfer.cli:main" in entry_points
    for group in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"].get("entry-points", ()):
        assert f"[{group}]" in entry_points
