"""The client's replies: from a real server, and from a scripted one that breaks as no flag can."""

import base64
import contextlib
import itertools
import json
import socket
import struct
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from services import foreign_server
from support import eventually, free_port

from pytest_rig.agent.threads import future_of
from pytest_rig.llama.client import Client, Disconnected, Refused

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
ASK = {"prompt": [1, 2]}


def event(**fields):
    return b"data: %s\n\n" % json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def token(number, text="x"):
    return event(content=text, tokens=[number], stop=False)


LAST = event(content="", stop=True, timings={"predicted_n": 1})


def chunks(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


class Script:
    """The test is the server: it starts a request, and then writes the answer by hand."""

    def __init__(self, listener, credentials):
        self._listener = listener
        self.client = Client(f"http://{credentials}127.0.0.1:{listener.getsockname()[1]}")

    def ask(self, method, *args):
        self.answer = future_of(getattr(self.client, method), *args)
        self.accept()

    def accept(self):
        self.line, _ = self._listener.accept()
        self.line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.line.makefile("rb") as file:
            self.head = b"".join(iter(file.readline, b"\r\n"))
            file.read(int(self.head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0))

    def end(self, *writes):
        with self.line, contextlib.suppress(ConnectionError):
            for data in writes:
                self.line.sendall(data)
        return self.answer.result(30)


@contextlib.contextmanager
def scripted(credentials=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield Script(listener, credentials)


def cut(data, places):
    edges = sorted({0, len(data), *(place % len(data) for place in places)})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def test_a_real_server_gives_two_clients_the_same():
    with foreign_server("--metrics", "-b", "64") as server:
        clients = [Client(server.url), Client(server.url)]
        body = {"prompt": list(range(300, 600)), "n_predict": 40, "n_probs": 200, "ignore_eos": True}
        one, other = (client.stream(body | {"temperature": 0, "cache_prompt": False}) for client in clients)
        assert (one.text, one.tokens, one.logprobs) == (other.text, other.tokens, other.logprobs)
        assert len(one.arrivals) == len(one.logprobs) == 40
        for client in clients:
            assert client.tokens_received == 40, "a step of the prefill is no token"
            assert len(client.call("/tokenize", {"content": "\u00e9" * 200_000})["tokens"]) == 400_000
            assert client.counters()["tokens_predicted_total"] == 80
            with pytest.raises(Refused, match="404"):
                client.call("/no such p\u00e4ge")


@settings(max_examples=40)
@given(
    texts=st.lists(
        st.sampled_from(['"stop":false', "data: \n\n", "\u00e9\u2028", "0\r\n\r\n", "a" * 9000]), max_size=6
    ),
    chunk_ends=st.lists(st.integers(0, 10**5), max_size=12),
    packet_ends=st.lists(st.integers(0, 10**5), max_size=12),
)
def test_a_stream_may_be_cut_anywhere(texts, chunk_ends, packet_ends):
    body = b":\n\n".join([*itertools.starmap(token, enumerate(texts)), LAST])
    with scripted() as script:
        script.ask("stream", ASK)
        reply = script.end(*cut(CHUNKED + chunks(*cut(body, chunk_ends), b""), packet_ends))
    assert (reply.text, reply.tokens) == ("".join(texts), list(range(len(texts))))
    assert reply.arrivals == sorted(reply.arrivals)


STREAMING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def relayed(body, places):
    with scripted() as script:
        script.answer = future_of(list, script.client.relay("/v1/chat/completions", {}, b"{}"))
        script.accept()
        return script.end(STREAMING, chunks(*cut(body, places), b""))[1:], script.client.tokens_received


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_relayed_stream_loses_no_byte_wherever_it_is_cut(line_end):
    """Cut before a colon, the rest of an event looks like a keep-alive comment."""
    events = [token(1, "data: "), b":\n\n: ping\n\n" + token(2), b"event: stop\n" + LAST, b"data: [DO"]
    events = [each.replace(b"\n", line_end) for each in events]
    body = b"".join(events)
    assert relayed(body, range(len(body))) == (events, 4)
    for place in range(len(body)):
        pieces, count = relayed(body, [place])
        assert (b"".join(pieces), count) == (body, 4)


def test_a_reader_that_falls_behind_a_real_server_gets_whole_events():
    """What has piled up is read a buffer at a time, whatever its events."""
    body = {"prompt": [1, 2], "n_predict": 300, "stream": True, "ignore_eos": True, "grammar": "root ::= [a-z]+"}
    with foreign_server("--metrics") as server:
        answer = (client := Client(server.url)).relay("/completion", {}, json.dumps(body).encode())
        assert next(answer) == (200, "text/event-stream")
        eventually(lambda: client.counters()["tokens_predicted_total"] == 300)
        events = [json.loads(line[6:]) for piece in answer for line in piece.splitlines() if line]
    assert len(events) == client.tokens_received == 301


def test_a_token_is_timed_and_counted_when_it_comes():
    with scripted() as script:
        script.ask("stream", ASK)
        script.line.sendall(CHUNKED)
        moments = []
        for number in range(3):
            moments.append(time.monotonic())
            script.line.sendall(chunks(token(number)))
            eventually(lambda: script.client.tokens_received > number)  # noqa: B023
            assert script.client.progress_at > moments[-1]
        moments.append(time.monotonic())
        reply = script.end(chunks(LAST))
    assert all(before < when < after for when, before, after in zip(reply.arrivals, moments, moments[1:], strict=False))
    assert len(reply.arrivals) == 3


def test_a_keep_alive_comment_is_no_progress():
    with scripted() as script:
        script.ask("stream", ASK)
        before = script.client.progress_at
        with pytest.raises(Disconnected):
            script.end(CHUNKED, chunks(b":\n\n"), chunks(b":\n\n", b""))
    assert script.client.progress_at == before


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        (chunks(b""), Disconnected, "broke off after 2 tokens"),
        (chunks(LAST[:-9], b""), Disconnected, "broke off after 2 tokens"),
        (chunks(LAST)[:-12], Disconnected, "/completion"),
        (b"", Disconnected, "/completion"),
        (chunks(b'data: {"stop":false,\n\n', LAST), Disconnected, "not an answer of llama-server"),
        (chunks(event(error={"code": 503, "message": "planted"})), Refused, "answered 503: planted"),
    ],
)
def test_a_stream_that_ends_badly_gives_no_reply(ending, error, words):
    with scripted() as script:
        script.ask("stream", ASK)
        with pytest.raises(error, match=words):
            script.end(CHUNKED, chunks(token(1), token(2)), ending)


def test_a_whole_answer_survives_a_reset_after_it():
    with scripted() as script:
        script.ask("stream", ASK)
        script.line.sendall(CHUNKED + chunks(token(7), LAST))
        eventually(lambda: script.client.tokens_received)
        script.line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert script.end().tokens == [7]


def test_an_abandoned_stream_hangs_up():
    with scripted() as script, contextlib.ExitStack() as later:
        script.ask("stream", ASK)
        later.enter_context(script.line)
        script.client.abandoned = True
        script.line.sendall(CHUNKED + chunks(token(1)))
        assert isinstance(script.answer.exception(30), Disconnected)


def test_half_of_the_counters_is_not_taken_for_all():
    with scripted() as script:
        script.ask("counters")
        with pytest.raises(Disconnected):
            script.end(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nllamacpp:n_decode_total 1")


def test_what_is_absent_silent_or_no_http_server_is_not_healthy():
    assert not Client(f"http://127.0.0.1:{free_port()}").is_healthy()
    with scripted() as script:
        script.ask("is_healthy", 30)
        assert not script.end(b"SSH-2.0-OpenSSH\r\n")
        assert not script.client.is_healthy(timeout=0.05)


def test_a_body_that_is_not_json_is_not_blamed_on_the_server():
    with pytest.raises(TypeError, match="not JSON serializable"):
        Client(f"http://127.0.0.1:{free_port()}").stream({"prompt": {1, 2}})


def test_an_attached_server_may_want_a_password_and_redirect():
    with scripted("me:secret@") as script:
        script.ask("call", "/props")
        assert b"Authorization: Basic " + base64.b64encode(b"me:secret") in script.head
        with script.line:
            script.line.sendall(b"HTTP/1.1 307 Moved\r\nLocation: /llama/props\r\nConnection: close\r\n\r\n")
        script.accept()
        assert script.head.startswith(b"GET /llama/props ")
        assert script.end(b"HTTP/1.1 200 OK\r\n\r\n[1]") == [1]
