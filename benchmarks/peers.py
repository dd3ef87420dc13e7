"""The peers' own Python environment. It is installed into the user's cache on first use, and when peers.txt changes."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

REQUIREMENTS = Path(__file__).with_name("peers.txt")


def peers_python() -> Path:
    folder = platformdirs.user_cache_path("outlast-benchmarks", ensure_exists=True) / "peers"
    python, stamp = folder / "bin" / "python", folder / "installed.sha256"
    wanted = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"Installing the peers into {folder}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            pip = ["uv", "pip", "install", "--python", python, "--compile-bytecode"]
            if not shutil.which("uv"):
                pip = [sys.executable, "-m", "pip", "--python", python, "install"]
            subprocess.run([*pip, "--quiet", "-r", REQUIREMENTS], check=True)
            stamp.write_text(wanted)
    return python
