"""The Hub's protocol on loopback, for one model, with faults on demand."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "owner/name"
PAGE_SIZE = 4


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_lfs(name):
    return name.endswith(".safetensors")


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_lfs(name) else git_hash(data)


class MockHub(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        scheme = "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{scheme}://127.0.0.1:{self.server_port}"
        # Large files come from a host of another name.
        self.cdn = f"{scheme}://localhost:{self.server_port}/cdn"
        self.commits, self.refs = {}, {}
        # "public", or "gated" or "private" for all but the holder of the token "secret".
        self.access = "public"
        self.honours_ranges = True
        # By a part of the path, what the next replies to a GET suffer: see `Handler.reply`.
        self.faults = {}
        self.released = threading.Event()
        # The path and the headers of each GET.
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, files, ref="main"):
        commit = git_hash(repr((len(self.commits), ref)).encode())
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def headers_of(self, part):
        return [headers for path, headers in self.requests if part in path]

    def server_close(self):
        self.released.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request, address):
        """Clients hang up on the faults."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.route()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.route()

    def route(self):
        hub, url = self.server, urlsplit(self.path)
        may_read = hub.access == "public" or self.headers["Authorization"] == "Bearer secret"
        match [unquote(part) for part in url.path.split("/")[1:]]:
            case ["cdn", commit, *path]:
                return self.send_file(hub.commits[commit]["/".join(path)], {})
            case ["api", "models", "owner", "name"]:
                action, revision = "revision", "main"
            case ["api", "models", "owner", "name", action, revision]:
                pass
            case ["owner", "name", "resolve" | "small" as action, revision, *path]:
                pass
            case _:
                return self.refuse(401, "RepoNotFound")
        if hub.access == "private" and not may_read:
            return self.refuse(401, "RepoNotFound")
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if action == "revision":
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            self.reply(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        elif action == "tree":
            self.send_tree(commit, int(parse_qs(url.query).get("cursor", [0])[0]), may_read)
        elif may_read:
            self.resolve(action, commit, "/".join(path))
        else:
            self.refuse(401, "GatedRepo")

    def send_tree(self, commit, start, may_read):
        items = [{"type": "directory", "path": "docs", "oid": "0" * 40, "size": 0}]
        for name, data in self.server.commits[commit].items():
            item = {"type": "file", "path": name, "oid": git_hash(data), "size": len(data)}
            if is_lfs(name):
                oid = etag(name, data) if may_read else "*" * 64
                item["oid"] = git_hash(oid.encode())
                item["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 130}
            items.append(item)
        end, headers = start + PAGE_SIZE, {}
        if end < len(items):
            url = f"{self.server.url}/api/models/{NAME}/tree/{commit}?recursive=true&cursor={end}"
            headers["Link"] = f'<{url}>; rel="next"'
        self.reply(200, json.dumps(items[start:end]).encode(), headers)

    def resolve(self, action, commit, name):
        headers = {"X-Repo-Commit": commit}
        if (data := self.server.commits[commit].get(name)) is None:
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        tag = f'"{etag(name, data)}"'
        if action == "small":
            return self.send_file(data, headers | {"ETag": tag})
        path = self.path.split("/", 5)[5]
        headers |= {"X-Linked-Etag": tag, "X-Linked-Size": len(data)}
        base = self.server.cdn if is_lfs(name) else f"/{NAME}/small"
        self.reply(
            302 if is_lfs(name) else 307, b"", headers | {"Location": f"{base}/{commit}/{path}"}
        )

    def send_file(self, data, headers):
        if not (self.headers["Range"] and self.server.honours_ranges):
            return self.reply(200, data, headers)
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        extent = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206, data[start:], headers | {"Content-Range": extent})

    def refuse(self, status, code):
        self.reply(status, b"", {"X-Error-Code": code})

    def reply(self, status, body, headers=None):
        planned = (faults for part, faults in self.server.faults.items() if part in self.path)
        fault = next(next(planned, iter([])), None) if self.command == "GET" else None
        match fault:
            case int():
                status, body, headers = fault, b"", None
            case "silence":
                self.server.released.wait()
            case "corrupt":
                body = body[:-1] + bytes([body[-1] ^ 1])
            case "html":
                body = b"<html>Log in to this network</html>"
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        half = len(body) // 2
        self.wfile.write(body[:half])
        if fault == "stall":
            self.server.released.wait()
        if fault == "cut":
            self.close_connection = True
        else:
            self.wfile.write(body[half:])
