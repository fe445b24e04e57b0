"""The middleware, added to an app as vLLM adds it, fetches from a real bucket."""

import shutil
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from running import quietly
from vllm_stand_in import serving

from tracelake.core.bucket import Bucket
from tracelake.core.errors import TracelakeError
from tracelake.core.storage import Folder
from tracelake.policy.backends.vllm_fetch import FetchWeights
from tracelake.policy.backends.vllm_servers import VllmServers
from tracelake.policy.config import VllmConfig


def test_a_server_fetches_each_version_checks_it_and_drops_the_old(toy_model, bucket, tmp_path, monkeypatch):
    def loaded():
        return [Path(body["kwargs"]["weights_path"]) for route, body, *_ in server.exchanges if "rpc" in route]

    (app := FastAPI()).add_middleware(FetchWeights)
    Folder(folder := shutil.copytree(toy_model, tmp_path / "model")).copy_to(stored := Bucket(bucket))
    with serving(toy_model) as server, TestClient(app) as client:
        servers = VllmServers(VllmConfig(urls=[server.url]), 2, quietly)
        servers.push(folder, "without", stored=stored)
        assert loaded() == [folder]
        server.middleware = client
        for version in "abc":
            servers.push(folder, version, stored=stored)
        assert [(each.name, each.exists()) for each in loaded()[1:]] == [("a", False), ("b", True), ("c", True)]
        assert not [*loaded()[-1].glob("*.pt")]
        stored.put("model.safetensors", b"other weights")
        with pytest.raises(TracelakeError, match="not the file that the learner has"):
            servers.push(folder, "d", stored=stored)
        assert (server.version, server.paused) == ("c", False)
        for name, url in (("../up", "http://127.0.0.1"), ("config.json", (folder / "config.json").as_uri())):
            body = {"version": "e", "files": {name: {"url": url, "sha256": ""}}, "keep": []}
            assert client.post("/tracelake/weights", json=body).json()["error"].endswith(("not plain", "not HTTP"))
        monkeypatch.setenv("VLLM_API_KEY", "a key")
        assert client.post("/tracelake/weights", json={}).status_code == 401
