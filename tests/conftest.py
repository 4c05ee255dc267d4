import os
import tempfile

import hypothesis
import pytest

import tokenreel
from tests.support import Service, make_texts, write_jsonl

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
    GRPC_VERBOSITY="NONE",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
)
for name in ("RANK", "WORLD_SIZE", "SLURM_NTASKS"):
    os.environ.pop(name, None)
_cache = tempfile.TemporaryDirectory()
os.environ["TOKENREEL_CACHE"] = _cache.name

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A folder with the dataset `mix`: three sources of several shards, with a validation split."""
    top = tmp_path_factory.mktemp("shared")
    sizes = {"prose": 60, "code": 35, "tiny": 9}
    sources = {
        name: {"inputs": write_jsonl(top / f"{name}.jsonl", make_texts(count, name))}
        for name, count in sizes.items()
    }
    recipe = {"tokenizer": "bytes", "sources": sources, "validation": 0.25, "unit_bytes": 512}
    tokenreel.build(recipe=recipe, out=top / "root" / "mix")
    return top / "root"


@pytest.fixture(scope="session")
def mix(root):
    return root / "mix"


@pytest.fixture(scope="session")
def server(root):
    with Service("serve", root) as service:
        yield service.address


@pytest.fixture(scope="session")
def gpt2():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached, and GPT-2's tokenizer is not cached")
    return "openai-community/gpt2"
