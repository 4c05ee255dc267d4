"""Each peer's own virtual environment, made on first use."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

_HOME = Path(".venv-peers")
_TORCH = f"torch=={version('torch').partition('+')[0]}"
_REQUIREMENTS = {
    "litdata": [_TORCH, "litdata==0.2.76"],
    "grain": [_TORCH, "grain==0.2.19"],
    "datasets": [_TORCH, "datasets==5.2.0"],
    "transformers": ["datasets==5.2.0", "transformers==5.27.1", "jinja2"],
    "fuse": ["fusepy==3.0.1"],
    "gigatoken": ["gigatoken==0.10.0", "numpy"],
    "datatrove": ["datatrove==0.10.1", "tokenizers<0.24", "transformers", "orjson", "regex"],
    "old-tokenizers": ["--editable", ".[build]", "tokenizers<0.24"],
}
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def python_of(peer: str) -> Path:
    home, wanted = (_HOME / peer).absolute(), " ".join(_REQUIREMENTS[peer])
    if not (home / "installed").exists() or (home / "installed").read_text() != wanted:
        print(f"installing {peer} into {_HOME}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *_REQUIREMENTS[peer]], check=True)
        (home / "installed").write_text(wanted)
    return home / "bin/python"


def switch_off_telemetry() -> None:
    os.environ.update(NO_TELEMETRY)
