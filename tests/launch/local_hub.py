"""As much of Hugging Face's hub as their clients need to fetch files, on this host."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
ROUTE = re.compile(
    r"(?:/api)?(?:/(?:models|datasets))?/(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<verb>revision|tree|resolve|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (
            headers | {"Content_Length": len(body), "X_Repo_Commit": COMMIT}
        ).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        url = urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        route = ROUTE.fullmatch(unquote(url.path))
        if not route or not (repository := self.server.root / route["name"]).is_dir():
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if route["revision"] not in (None, "main", COMMIT):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")

        def entries(paths):
            return [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": str(path.relative_to(repository)),
                    "size": path.stat().st_size,
                    "oid": COMMIT if path.is_dir() else hashlib.sha1(path.read_bytes()).hexdigest(),
                }
                for path in sorted(paths)
                if path.exists()
            ]

        path = repository / (route["path"] or "")
        if route["verb"] in (None, "revision"):
            files = [each for each in entries(path.rglob("*")) if each["type"] == "file"]
            siblings = [{"rfilename": each["path"]} for each in files]
            return self.reply({"id": route["name"], "sha": COMMIT, "siblings": siblings})
        if route["verb"] == "paths-info":
            return self.reply(entries(repository / each for each in form["paths"]))
        if route["verb"] == "tree" and path.is_dir():
            is_deep = "recursive=true" in url.query.lower()
            return self.reply(entries(path.rglob("*") if is_deep else path.iterdir()))
        if route["verb"] == "resolve" and path.is_file():
            self.server.fetched += [route["path"]] * (self.command == "GET")
            return self.reply(path.read_bytes(), ETag=entries([path])[0]["oid"])
        return self.reply({}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_POST = do_GET


class LocalHub(ThreadingHTTPServer):
    """Serves the folder `root` / OWNER / NAME as a model and as a data set."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.fetched = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()
