"""A faulty llama-server: the real one behind a proxy, for the faults that no flag provokes.

proxy.py FAULT REAL_SERVER ARGUMENTS...
"""

import http.client
import json
import re
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

fault, *argv = sys.argv[1:]
place = argv.index("--port") + 1
with socket.create_server(("127.0.0.1", 0)) as probe:
    front, argv[place] = int(argv[place]), str(probe.getsockname()[1])
planted = []


def is_part_of_a_long_history(body):
    """Its first, short pieces count too: a start that changed on the way would show as a cache miss instead."""
    length = len(body["prompt"]) if isinstance(body.get("prompt"), list) else 0
    return length > (70 if body.get("cache_prompt", True) else 110)


def meddle_with_request(path, body):
    if fault == "always-cached":
        body.pop("cache_prompt", None)
    elif fault == "short-replies" and body.get("n_predict", 0) > 8:
        body["n_predict"] -= 1
    elif fault == "wavers" and body.get("n_probs"):
        planted.append(None)
        body |= {"temperature": 2, "top_k": 40, "seed": len(planted)}
    elif fault == "restores-damaged" and "action=restore" in path:
        file = Path(argv[argv.index("--slot-save-path") + 1], body["filename"])
        data = file.read_bytes()
        file.write_bytes(data[:-4096] + bytes(4096))
    elif fault == "forgets-the-start" and is_part_of_a_long_history(body):
        body["prompt"][:64] = body["prompt"][70:71] * 64
    elif path == "/tokenize":
        planted.extend(re.findall(r'password for .* is "([a-z]+)"', body["content"]) if fault == "leaks" else [])
    return body


def meddle_with_line(line, body):
    if fault == "leaks" and planted and body.get("id_slot") == 1 and b'"stop":true' in line:
        return line.replace(b'"content":""', b'"content":" %s"' % " ".join(planted).encode(), 1)
    if fault.startswith("commit="):
        return re.sub(rb'"build_info":"[^"]*"', f'"build_info":"b1-{fault[7:]}"'.encode(), line)
    if fault == "says-nothing" and body.get("n_probs"):
        return re.sub(rb'"content":"[^"]*"', b'"content":""', line)
    if fault == "fails-mid-stream" and body.get("n_predict", 0) > 8 and b'"stop":true' in line:
        return b'data: {"error":{"code":500,"message":"planted"}}\n'
    return line


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = meddle_with_request(self.path, json.loads(raw)) if raw else {}
        back = http.client.HTTPConnection("127.0.0.1", int(argv[place]))
        try:
            back.request(self.command, self.path, json.dumps(body) if raw else None)
            answer = back.getresponse()
        except OSError:
            return self.send_error(503)
        self.send_response(answer.status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for line in (meddle_with_line(line, body) for line in answer):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        return self.wfile.write(b"0\r\n\r\n")

    do_POST = do_GET
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


subprocess.Popen(argv)
ThreadingHTTPServer(("127.0.0.1", front), Proxy).serve_forever()
