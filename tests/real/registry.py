"""A model registry on loopback, for Ollama to pull from. It gives one model under any name.

python registry.py PORT FOLDER      FOLDER is what local-model.sh has set up
"""

import hashlib
import json
import mmap
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Registry(ThreadingHTTPServer):
    def __init__(self, port, folder):
        self.blobs = {}
        with (folder / "smol.gguf").open("rb") as file:
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        template = (folder / "Modelfile.tools").read_bytes().split(b'"""')[1]
        parameters = json.dumps({"stop": ["<|im_end|>"], "repeat_penalty": 1, "temperature": 0}).encode()
        parts = {"model": weights, "template": template, "params": parameters}
        layers = [self.layer(f"ollama.image.{kind}", data) for kind, data in parts.items()]
        config = self.layer("docker.container.image.v1+json", b'{"model_format": "gguf"}')
        self.manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
        super().__init__(("127.0.0.1", port), Handler)

    def layer(self, kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.blobs[digest] = memoryview(data)
        return {"mediaType": f"application/vnd.{kind}", "digest": digest, "size": len(data)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.manifest if "/manifests/" in self.path else self.server.blobs[self.path.split("/")[-1]]
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", f"http://{self.headers['Host']}{self.path}")  # Ollama insists on one.
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # Ollama hangs up once it has the Location.
                self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    Registry(int(sys.argv[1]), Path(sys.argv[2])).serve_forever()
