from collections.abc import Iterator
from pathlib import Path

import pytest
from support import TEAM

import rrmaj


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    """Tests run offline, with empty caches, in a temporary directory."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("RRMAJ_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lab() -> Iterator[rrmaj.Lab]:
    with rrmaj.Lab(**TEAM) as lab:
        yield lab
