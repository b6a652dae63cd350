"""Tests of published weights, downloaded from a local server."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import s2anet
from s2anet.cli import main
from s2anet.engine.converters.published import PUBLISHED_WEIGHTS
from s2anet.errors import UserError
from tests.support.scenes import write_scenes

pytestmark = pytest.mark.usefixtures("fast_runs")

NAME = "s2anet-r50-dota"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()
        self.wfile.write(self.server.content[: self.server.byte_limit])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(shared, tmp_path, monkeypatch):
    """A local server with mmrotate's weights, whose stored config is invalid."""
    content = torch.load(shared / "reference/lineages/mmrotate0/checkpoint.pth")
    torch.save(content | {"meta": {"config": "model = 1 +"}}, tmp_path / "served.pth")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = (tmp_path / "served.pth").read_bytes()
        server.byte_limit, server.request_count = None, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, digest = f"http://127.0.0.1:{server.server_port}/a.pth", hashlib.sha256(server.content)
        monkeypatch.setitem(
            PUBLISHED_WEIGHTS,
            NAME,
            replace(PUBLISHED_WEIGHTS[NAME], url=url, sha256=digest.hexdigest()[:8]),
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_published_name_downloads_once_and_matches_file(server, shared, tmp_path, capsys):
    image = shared / "reference/lineages/image.png"
    assert main(["predict", NAME, str(image), f"--out={tmp_path / 'a.csv'}"]) == 0
    expected = s2anet.Detector(shared / "reference/lineages/mmrotate0/checkpoint.pth").predict(
        image
    )
    assert s2anet.Detector(NAME).predict(image).boxes.tolist() == expected.boxes.tolist()
    assert server.request_count == 1
    capsys.readouterr()
    assert main(["models"]) == 0 and "cached" in capsys.readouterr().out
    assert (
        main(["cache", "--clear", "weights"]) == 0
        and not PUBLISHED_WEIGHTS[NAME].cache_path.exists()
    )


def test_finetune_accepts_published_name(server, tmp_path):
    write_scenes(tmp_path / "data/train", 3)
    paths = {"data": tmp_path / "data", "work_dir": tmp_path / "run"}
    run = s2anet.train("s2anet_r50_fpn_1x_dota", finetune=NAME, epochs=1, size=96, **paths)
    assert s2anet.Detector(run.checkpoint).classes == ("ship",)


@pytest.mark.parametrize("fault", ["truncated", "altered", "no network"])
def test_download_failure_leaves_no_file(server, fault):
    if fault == "truncated":
        server.byte_limit = 1000
    elif fault == "altered":
        server.content = server.content[:-1] + b"!"
    else:
        server.shutdown()
        server.server_close()
    with pytest.raises(UserError, match="save it as" if fault == "no network" else "was discarded"):
        s2anet.Detector(NAME)
    assert [
        path.name
        for path in PUBLISHED_WEIGHTS[NAME].cache_path.parent.iterdir()
        if path.suffix != ".lock"
    ] == []


def test_published_name_manual_or_misspelled_is_explained():
    with pytest.raises(UserError, match=r"drive\.google\.com.*save it as .*s2anet-r101-hrsc\.pth"):
        s2anet.Detector("s2anet-r101-hrsc")
    with pytest.raises(UserError, match=f"Did you mean {NAME}"):
        s2anet.Detector("s2anet_r50_dota")
