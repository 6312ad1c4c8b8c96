import shutil

import pytest

from gardu_agent import runtimes


def test_with_no_isolating_runtime_each_reason_is_given(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(runtimes.Unusable, match="use --runtime process") as refusal:
        runtimes.choose(None)
    assert str(refusal.value.reason) == (
        "neither Docker nor Podman is installed, and bubblewrap is not installed"
    )
