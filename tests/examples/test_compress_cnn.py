import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "compress_cnn.py"


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_digits_end_in_a_small_accurate_model(tmp_path):
    process = run("--epochs", "5", "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    trained, reloaded = map(float, re.findall(r"Test accuracy.* ([\d.]+)%", process.stdout))
    assert trained == reloaded > 90
    files = [path for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 31_000
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_folder_gives_one_message(tmp_path):
    process = run("--data", tmp_path, "--out", tmp_path)
    assert process.returncode == 2
    assert "holds neither" in process.stderr
    assert "Traceback" not in process.stderr
