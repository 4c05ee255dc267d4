import pytest

from tests.curate.support import build_web, make_records


@pytest.fixture(scope="session")
def records():
    return make_records()


@pytest.fixture(scope="session")
def web(tmp_path_factory, records):
    """Two sources of several shards, with fields and a validation split. Never written to."""
    return build_web(tmp_path_factory.mktemp("web"), records)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("tokenreel.curate.output.SHARD_TOKENS", 300)
