import hashlib
import http.server
import threading

import pytest

from netcarve import InputError
from netcarve.data.download import download

CONTENT = bytes(range(256)) * 40
CHECKSUM = hashlib.md5(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """Yields a server's address, and the list of the paths and starts that it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            asked.append((self.path, start))
            if self.path == "/down" or start >= len(CONTENT):
                self.send_error(503 if self.path == "/down" else 416)
                return
            start = 0 if self.path == "/whole" else start
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(CONTENT) - start))
            self.end_headers()
            sent = {"/breaks": CONTENT[start : start + 4000], "/wrong": CONTENT[::-1][start:]}
            self.wfile.write(sent.get(self.path, CONTENT[start:]))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


@pytest.mark.parametrize(
    ("paths", "left", "starts"),
    [
        (["/breaks"], b"", [0, 4000, 8000]),
        (["/down", "/wrong", "/good"], b"", [0, 0, 0]),
        (["/good"], CONTENT[:99], [99]),
        (["/whole"], CONTENT[:99], [99]),
        (["/good"], b"junk", [4, 0]),
        (["/good"], CONTENT * 2, [2 * len(CONTENT), 0]),
    ],
    ids=["resumes", "next address", "earlier part", "no ranges", "wrong part", "too long a part"],
)
def test_a_download_goes_on_where_it_stopped(paths, left, starts, server, tmp_path):
    address, asked = server
    (tmp_path / "file.partial").write_bytes(left)
    download([address + path for path in paths], tmp_path / "file", CHECKSUM, lambda *_: None)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]
    assert [start for _, start in asked] == starts


def test_what_has_arrived_outlasts_a_failure(server, tmp_path):
    (tmp_path / "file.partial").write_bytes(CONTENT[:99])
    with pytest.raises(InputError, match="Service Unavailable"):
        download([f"{server[0]}/down"], tmp_path / "file", CHECKSUM, lambda *_: None)
    assert (tmp_path / "file.partial").read_bytes() == CONTENT[:99]
