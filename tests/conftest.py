import os
import signal
import tempfile

import hypothesis
import pytest

import tokenreel
from tests.support import TEST_ACCOUNT, Service, make_texts, write_jsonl
from tokenreel.store.remote.stores import forget_stores

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    TEST_ACCOUNT,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    GRPC_VERBOSITY="NONE",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
    JAX_PLATFORMS="cpu",  # or it would look for a TPU, by asking for cloud metadata
)
for name in ("RANK", "WORLD_SIZE", "SLURM_NTASKS"):
    os.environ.pop(name, None)
_cache = tempfile.TemporaryDirectory()
os.environ["TOKENREEL_CACHE"] = _cache.name
# A background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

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


@pytest.fixture
def last_report_arrives(monkeypatch):
    """Makes a closing loader wait longer for its last report, which a busy machine may need."""
    monkeypatch.setattr("tokenreel.trainer.reporting._LAST_SECONDS", 30)


def _on_the_hub(model):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(model, "tokenizer.json")
    except OSError:
        pytest.skip(
            f"the Hugging Face Hub cannot be reached, and {model}'s tokenizer is not cached"
        )
    return model


@pytest.fixture(scope="session")
def gpt2():
    return _on_the_hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def t5():
    return _on_the_hub("google-t5/t5-small")


@pytest.fixture(scope="session")
def smollm2():
    return _on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session", params=["moto", pytest.param("seaweedfs", marks=pytest.mark.s3)])
def s3_session(request, tmp_path_factory):
    from tests.buckets import s3_server

    forget_stores()  # each remembers its endpoint
    with s3_server(request.param, tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy


@pytest.fixture
def s3(s3_session):
    """The proxy, with no fault set, and with `top` as a URL of this test's own."""
    s3_session.prefix = f"t{os.urandom(4).hex()}"
    s3_session.top = f"s3://data/{s3_session.prefix}"
    s3_session.seen, s3_session.sent, s3_session.signed = [], [], []
    yield s3_session
    s3_session.fault = lambda method, path: None
