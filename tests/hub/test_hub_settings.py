"""The environment's variables mean what they mean to Python."""

import contextlib
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest
from commands import assert_refused
from hub_commands import (
    assert_fell_back,
    loads,
    sample,
)
from mock_hub import NAME, MockHub


@pytest.mark.parametrize(
    ("variables", "offline"),
    [
        ({"TRANSFORMERS_OFFLINE": "1"}, True),
        ({"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": "Yes"}, True),
        ({"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}, False),
    ],
)
def test_offline_is_read_as_in_python(hub, variables, offline):
    ran = sample(**variables)
    assert (ran.returncode, bool(hub.requests)) == ((2, False) if offline else (0, True))
    assert ("TRANSFORMERS_OFFLINE is set" in ran.stderr) == offline


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"HF_HOME": "~/hf"}, "hf/hub"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
        ({"HF_HUB_CACHE": "$HOME/new", "HUGGINGFACE_HUB_CACHE": "~/old"}, "new"),
    ],
)
def test_the_cache_is_where_python_has_it(hub, tmp_path, monkeypatch, variables, place):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.chdir(tmp_path)
    loads(HOME=str(tmp_path), **variables)
    assert (tmp_path / place / hub.folder.name).is_dir()


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}, "Bearer saved"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_TOKEN": "given"}, None),
        ({"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "given\r\n"}, "Bearer given"),
    ],
)
def test_the_token_is_the_one_that_python_sends(hub, variables, sent):
    hub.cache.mkdir(parents=True)
    (hub.cache.parent / "token").write_text("saved\n")
    loads(**variables)
    assert {headers["Authorization"] for headers in hub.headers_of(NAME)} == {sent}


def test_a_bad_setting_is_named(hub):
    assert_refused(sample(HF_HUB_ETAG_TIMEOUT="soon"), "HF_HUB_ETAG_TIMEOUT must be whole seconds")
    assert_refused(ran := sample(HF_TOKEN="two\nlines"), "the token is malformed")
    assert "lines" not in ran.stderr


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that leads only to the mock."""

    def handle(self):
        def copy(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        self.server.seen.append(self.rfile.readline())
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(self.server.target) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=[self.request, upstream], daemon=True).start()
            copy(upstream, self.request)


def test_a_proxy_and_a_private_certificate_are_honoured(hub, files, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    request += (
        " -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as secure, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        secure.push(files)
        proxy.target, proxy.seen, proxy.daemon_threads = secure.server_address, [], True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        route = {
            "HF_ENDPOINT": secure.url,
            "https_proxy": f"http://127.0.0.1:{proxy.server_address[1]}",
        }
        expected = loads(**route, SSL_CERT_FILE=str(certificate))
        assert f"CONNECT localhost:{secure.server_port} HTTP/1.1\r\n".encode() in proxy.seen
        proxy.seen.clear()
        assert_fell_back(sample(**route, no_proxy="127.0.0.1"), expected, "certificate")
        assert not proxy.seen
        proxy.shutdown()
