"""Download, caching and verification of public files, from a loopback server."""

import gzip
import hashlib
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pooch
import pytest

import bnnrg
from bnnrg import datasets
from bnnrg.datasets import mirabest_archive, shifted
from bnnrg.datasets.download import PublicFile
from examples import write_set


@pytest.fixture(autouse=True)
def skip_retry_delay(monkeypatch):
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def server(tmp_path):
    """A directory, and the loopback URL that serves it."""
    (directory := tmp_path / "public").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory, f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def publish_file(server, content):
    """Serve ``content``, and return its description with the correct checksum."""
    directory, address = server
    (directory / "file").write_bytes(content)
    return PublicFile("file", f"{address}/file", f"sha256:{hashlib.sha256(content).hexdigest()}")


def test_download_is_cached_and_repeated_if_cache_is_corrupt(server):
    file = publish_file(server, b"galaxies")
    file.fetch_path().write_bytes(b"gal")
    assert file.fetch_path().read_bytes() == b"galaxies"
    (server[0] / "file").unlink()
    assert file.fetch_path().read_bytes() == b"galaxies"


@pytest.mark.parametrize("partial_response", [b"", b"HTTP/1.0 200 OK\r\nContent-Length: 8\r\n\r\ngal"])
def test_download_is_retried_after_dropped_connection(partial_response, server, monkeypatch):
    def drop_connection(handler):
        monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", send_file)
        handler.wfile.write(partial_response)

    send_file = SimpleHTTPRequestHandler.do_GET
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", drop_connection)
    assert publish_file(server, b"galaxies").fetch_path().read_bytes() == b"galaxies"
    assert SimpleHTTPRequestHandler.do_GET is send_file


def test_truncated_download_raises_checksum_error(server):
    file = publish_file(server, b"galaxies")
    (server[0] / "file").write_bytes(b"gal")
    with pytest.raises(bnnrg.DataUnavailableError, match=r"checksum mismatch.*set BNNRG_DATA"):
        file.fetch_path()


def test_default_fit_raises_if_mirabest_is_unavailable():
    with pytest.raises(bnnrg.DataUnavailableError, match=r"get it from http.*set BNNRG_DATA"):
        bnnrg.fit(bnnrg.Classifier())


def test_corrupt_local_archive_is_rejected_and_unmodified(tmp_path, monkeypatch):
    monkeypatch.setenv("BNNRG_DATA", str(tmp_path))
    (archive := tmp_path / mirabest_archive.ARCHIVE.name).write_bytes(b"truncated")
    with pytest.raises(bnnrg.InputError, match="truncated or another edition; replace it"):
        datasets.mirabest()
    assert archive.read_bytes() == b"truncated"


@pytest.mark.real_data
def test_later_mirabest_edition_is_rejected(tmp_path, monkeypatch):
    shutil.copy(
        Path(os.environ["BNNRG_DATA"], "MiraBest_F_batches.tar.gz"), tmp_path / mirabest_archive.ARCHIVE.name
    )
    monkeypatch.setenv("BNNRG_DATA", str(tmp_path))
    with pytest.raises(bnnrg.InputError, match="another edition"):
        datasets.mirabest()


def test_galaxy_mnist_is_downloaded_and_converted_to_stamps(server, tmp_path, monkeypatch):
    red = np.full((3, 224, 224, 3), [200, 0, 0], np.uint8)
    compressed = gzip.compress(write_set(tmp_path / "raw.h5", red, [0, 1, 2]).read_bytes())
    monkeypatch.setattr(shifted, "GALAXY_MNIST", publish_file(server, compressed))
    np.testing.assert_array_equal(datasets.galaxy_mnist(2).images, np.full((2, 150, 150), round(0.299 * 200)))
