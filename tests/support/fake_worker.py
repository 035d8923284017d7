"""A worker that misbehaves as its model's name says. It imports nothing heavy, so it starts at once."""

import json
import os
import signal
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

SLOW_STEPS = 70
# `moebox`, with this module for a worker.
MOEBOX = (
    sys.executable,
    "-c",
    "import functools; from appliance.cli import main, up;"
    "up.ProcessRuntime = functools.partial(up.ProcessRuntime, module='tests.support.fake_worker'); main.main()",
)
IMPORT_PATH = {
    "PYTHONPATH": os.pathsep.join(filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))))
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.polls += 1
        status = {"state": "ready", "version": "fake"}
        if server.name == "hangs":
            status |= {"state": "loading", "loaded_bytes": 1024, "total_bytes": 4096}
        elif server.name == "slow" and server.polls < SLOW_STEPS:
            status |= {"state": "loading", "loaded_bytes": server.polls, "total_bytes": SLOW_STEPS}
        elif server.name == "refuses":
            status |= {"state": "failed", "cause": "the weights are wrong", "remedy": "mend them"}
        self.reply(200, status)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.send_chunk(b'data: {"first": true}\n\ndata: {"half of')
        if body.get("then") == "die":
            os._exit(9)
        if body.get("then") == "wait":
            print("waiting", flush=True)
            self.rfile.read(1)
            os.write(1, b"the client left\n")
            self.close_connection = True
        elif body.get("stream"):
            self.send_chunk(b' one": true}\n\ndata: [DONE]\n\n')
            self.send_chunk(b"")
        else:
            echo = {"path": self.path, "body": body, "headers": dict(self.headers), "environment": dict(os.environ)}
            self.reply(body.get("status", 200), echo)

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def reply(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def main():
    spec = json.loads(Path(sys.argv[1]).read_text())
    name = spec["name"]
    print(f"pid {os.getpid()} context {spec['plan']['context']}", flush=True)
    if name == "crashes":
        sys.exit(f"error of {os.getpid()}")
    if name == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if name == "floods":
        sys.stdout.write(("x" * 99 + "\n") * 100_000 + "the flood is over\n")
        sys.stdout.flush()
    if name == "mute":
        time.sleep(600)
    server = socketserver.ThreadingUnixStreamServer(spec["socket"], Handler)
    server.name, server.polls = name, 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
