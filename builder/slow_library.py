"""What to tell someone who builds with the old `tokenizers`."""

import json
import shlex

_TIMES_SLOWER = 21  # see "Building" in docs/performance.md


def slow_library(library: str) -> str:
    return (
        f"{library} is installed, and a build takes about {_TIMES_SLOWER} times as long with it as "
        "with tokenizers 1.0. transformers requires it, so give the builder an environment of its "
        "own, and run builder-env/bin/tokenreel:\n  python3 -m venv builder-env && "
        f"builder-env/bin/pip install 'tokenizers>=1' {shlex.quote(_requirement())}"
    )


def _requirement() -> str:
    """This same tokenreel, from wherever it was installed."""
    from importlib import metadata

    installed = metadata.distribution("tokenreel")
    if not (recorded := installed.read_text("direct_url.json")):
        return f"tokenreel[build]=={installed.version}"
    origin = json.loads(recorded)
    url = origin["url"]
    if checkout := origin.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"tokenreel[build] @ {url}"
