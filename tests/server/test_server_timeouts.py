"""What the server does when time passes: idle and slow clients, and unused statements.

Where something must not time out, its pauses are a small part of the limit.
"""

import json
import select
import socket
import time
from contextlib import closing
from http.client import HTTPResponse

import pytest
from samples import ASK, CHAT, COMPLETE, ENDLESS, EXECUTE, HELLO, PREPARE

import spanwise
from doors import TINY
from servers import answer, metrics, refusal, send, serve, wait_for, wait_until_idle

LIMIT, PAUSE = 2, 0.1
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
STATEMENTS = "spanwise_prepared_statements"


def server_with(flag):
    """The other limits keep their defaults, which are longer than `connect` waits."""
    with serve(TINY, flag, LIMIT, "--set", "kv_memory=16MB") as server:
        yield server.url


@pytest.fixture(scope="module")
def closes_idle():
    yield from server_with("--idle-seconds")


@pytest.fixture(scope="module")
def impatient():
    yield from server_with("--patience-seconds")


@pytest.fixture(scope="module")
def forgetful():
    yield from server_with("--prepared-seconds")


def connect(url):
    """Its window is small, so the server soon sees whether it reads."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    connection.settimeout(25)
    connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    return connection


def post(path, body, size=0):
    text = json.dumps(body).ljust(size)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def status(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        json.loads(response.read())
        return response.status


def trickle(connection, data, step):
    """Stops once there is an answer."""
    for at in range(0, len(data), step):
        connection.sendall(data[at : at + step])
        if select.select([connection], [], [], PAUSE)[0]:
            return


def test_only_an_idle_connection_is_closed(closes_idle):
    with connect(closes_idle) as unused, connect(closes_idle) as used:
        with closing(send(closes_idle, COMPLETE, ENDLESS)):
            for _ in range(int(1.5 * LIMIT / PAUSE)):
                used.sendall(HEALTH)
                assert status(used) == 200
                time.sleep(PAUSE)
            assert metrics(closes_idle)["spanwise_requests_in_progress"] == 1
        assert unused.recv(1) == used.recv(1) == b""


def test_a_request_that_stops_coming_gets_408(impatient):
    """What a large part has earned does not excuse a long pause."""
    request = post(CHAT, {}, 2_000_000)
    with connect(impatient) as in_head, connect(impatient) as in_body:
        in_head.sendall(request[:10])
        in_body.sendall(request[:-1])
        for connection in (in_head, in_body):
            assert (status(connection), connection.recv(1)) == (408, b"")
    wait_until_idle(impatient)


def test_a_request_has_more_time_only_for_more_bytes(impatient):
    chat, steps = {"messages": HELLO, "max_tokens": 1}, int(1.5 * LIMIT / PAUSE)
    with connect(impatient) as steady:
        trickle(steady, post(CHAT, chat, 5000 * steps), 5000)
        assert status(steady) == 200
    # Its head and its body each take less than the limit.
    with connect(impatient) as slow:
        request = post(CHAT, chat)
        trickle(slow, request, len(request) // steps)
        assert status(slow) == 408


def test_a_client_has_left_only_when_it_reads_nothing(impatient):
    left = f'spanwise_requests_total{{route="{COMPLETE}",status="499"}}'
    with connect(impatient) as connection:
        connection.sendall(post(COMPLETE, ENDLESS | {"stream": True, "logprobs": 20}))
        # The server's buffer grows to megabytes, and this hardly empties it.
        for _ in range(int(2.5 * LIMIT / PAUSE)):
            assert connection.recv(8192)
            time.sleep(PAUSE)
        assert left not in metrics(impatient)
        wait_for(impatient, lambda now: left in now)
        wait_until_idle(impatient)


def test_only_an_unused_statement_expires(forgetful):
    used, unused = (
        {"prepared": answer(forgetful, PREPARE, ASK)["id"], "params": {"word": "a"}} for _ in "ab"
    )

    def use(now):
        answer(forgetful, EXECUTE, used)
        return now[STATEMENTS] < 2

    # No request names it, and nothing is prepared after it.
    assert wait_for(forgetful, use)[STATEMENTS] == 1
    assert refusal(forgetful, EXECUTE, unused, status=404)["code"] == "prepared_not_found"
    refusal(forgetful, f"{PREPARE}/{unused['prepared']}", method="DELETE", status=404)
    answer(forgetful, f"{PREPARE}/{used['prepared']}", method="DELETE")


def test_a_client_prepares_an_expired_statement_again(forgetful, engine):
    with spanwise.Client(forgetful) as client:
        prepared = client.prepare(ASK)
        expected = engine.run(ASK, {"word": "a"}).text
        assert prepared.run({"word": "a"}).text == expected
        wait_for(forgetful, lambda now: now[STATEMENTS] == 0)
        assert prepared.run({"word": "a"}).text == expected
        assert metrics(forgetful)[STATEMENTS] == 1
