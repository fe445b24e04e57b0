"""A real `tracelake serve`, and plain HTTP to it."""

import http.client
import json
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from commands import fork
from forking import Forked


@contextmanager
def serving(home, *options, by=fork, **variables):
    with by(home, "serve", "--port=0", "--json", *options, **variables) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield Server(json.loads(line)["url"], process)
        finally:
            process.terminate()
            complaints = process.communicate(timeout=30)[1]
    assert "Traceback" not in complaints, complaints


class Server:
    def __init__(self, url, process):
        self.url, self.process = url, process

    @property
    def pid(self):
        assert not isinstance(self.process, Forked), "only with by=spawn is it the server's own"
        return self.process.pid

    def open(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", urlsplit(self.url).port, timeout=60)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, named)
        return connection, connection.getresponse()

    def ask(self, path, body=None, **headers):
        connection, reply = self.open(path, body, **headers)
        with closing(connection):
            reply.body = reply.read()
        return reply

    def json(self, path, **headers):
        reply = self.ask(path, **headers)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    @contextmanager
    def listen(self, query="", **headers):
        """Gives (id, event) pairs. The server has fixed the start by the time that the block begins."""
        connection, reply = self.open(f"/api/events/stream?{query}", **headers)
        assert reply.status == 200, reply.read()

        def events():
            for line in reply:
                if line.startswith(b"id: "):
                    last_id = line[4:].strip().decode()
                elif line.startswith(b"data: "):
                    yield last_id, json.loads(line[6:])

        with closing(connection):
            yield events()
