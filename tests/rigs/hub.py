"""A Hugging Face hub on loopback. `hub.py FOLDER` serves FOLDER/{models,datasets}/OWNER/NAME, and prints its address.

A repository with a file `GATED` refuses all that bring no token. Each download is noted in FOLDER/downloads.
"""

import hashlib
import http.server
import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT, COMMIT = Path(sys.argv[1]), "c" * 40


def entry(file):
    return {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body), "X_Repo_Commit": COMMIT}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(/api)?(?:/(models|datasets))?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
        is_api, kind, name, action, rest = route.groups() if route else (None,) * 5
        folder = ROOT / (kind or "models") / str(name)
        if not folder.is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        if is_api and not rest:
            listing = [entry(file) for file in folder.iterdir()]
            return self.answer(200, json.dumps(listing if action in ("tree", "paths-info") else INFO).encode())
        if (folder / "GATED").exists() and not self.headers["Authorization"]:
            return self.answer(401, X_Error_Code="GatedRepo")
        if not (folder / rest).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound")
        content = (folder / rest).read_bytes()
        if self.command == "GET":
            with (ROOT / "downloads").open("a") as notes:
                print(rest, file=notes)
        return self.answer(200, content, ETag=f'"{hashlib.sha1(rest.encode() + content).hexdigest()}"')

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


INFO = {"id": "any/name", "sha": COMMIT}
with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
