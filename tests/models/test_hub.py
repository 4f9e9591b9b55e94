import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from netcarve import InputError
from netcarve.models.pretrained import hub

FILES = {"/me/net/model.safetensors": b"weights", "/me/net/README.md": b"license: mit\n"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        content = FILES.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FILES[self.path])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """Serves FILES in the Hub's place, and lists the requests for them."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.requests
        server.shutdown()


def test_a_model_is_downloaded_once_and_a_local_folder_comes_first(requests, monkeypatch, capfd):
    folder = hub.model_folder("me/net")
    assert (folder / "model.safetensors").read_bytes() == b"weights"
    assert hub.licence_in(folder) == "mit"
    assert capfd.readouterr() == ("", "")
    requests.clear()
    monkeypatch.setenv("NETCARVE_WEIGHTS", "local")
    assert hub.model_folder("me/net") == folder
    Path("local/me/net").mkdir(parents=True)
    Path("local/me/net/model.safetensors").touch()
    assert hub.model_folder("me/net") == Path("local/me/net").absolute()
    assert not requests


def test_a_missing_model_is_refused_after_one_request(requests):
    with pytest.raises(InputError, match=r"me/other cannot be fetched: .*HTTP 404.*NETCARVE_WEIGHTS=DIR"):
        hub.model_folder("me/other")
    assert len(requests) == 1
