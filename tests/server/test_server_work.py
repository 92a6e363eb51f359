"""Sharing the scheduler, leaving, draining, and the figures that show them."""

import json
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from samples import CHAT, COMPLETE, ENDLESS, ENDLESS_QUERY, EXECUTE, HELLO, uncached

from doors import TINY
from servers import answer, call, events, metrics, send, serve, wait_for, wait_until_idle
from spanwise import g, param, user

GENERATED, RUNNING = "spanwise_generated_tokens_total", "vllm:num_requests_running"
ENDLESS_ROWS = {
    "query": g(user(param("n")), max_tokens=1900, temperature=2),
    "rows": [{"n": str(n)} for n in range(8000)],
}


def count(found, status):
    return sum(value for name, value in found.items() if f'status="{status}"' in name)


@pytest.mark.parametrize(
    ("path", "body", "whole"),
    [
        (CHAT, {"messages": HELLO, "n": 128, "max_tokens": 1900, "ignore_eos": True}, 243_200),
        (COMPLETE, ENDLESS, 10**6),
        (COMPLETE, ENDLESS | {"stream": True}, 10**6),
        (EXECUTE, ENDLESS_QUERY, 10**6),
        (f"{EXECUTE}?stream=true", ENDLESS_QUERY, 10**6),
        (EXECUTE, ENDLESS_ROWS, 10**6),
    ],
    ids=["chat", "completions", "streamed", "query", "streamed_query", "rows"],
)
def test_a_client_that_leaves_frees_its_work_and_pages(url, path, body, whole):
    before = metrics(url)
    with closing(send(url, path, body)):
        busy = wait_for(url, lambda now: now[RUNNING] and now['spanwise_kv_pages{state="held"}'])
        assert busy["spanwise_requests_in_progress"] == 1
        assert 0 < busy["vllm:kv_cache_usage_perc"] <= 1
    after = wait_until_idle(url)
    assert count(after, 499) == count(before, 499) + 1
    assert after[GENERATED] - before[GENERATED] < whole
    assert after["spanwise_kv_pages"] == before["spanwise_kv_pages"]
    assert after["vllm:kv_cache_usage_perc"] == 0


def test_chats_at_once_get_the_answers_that_they_get_alone(url):
    def chat(seed):
        body = {"messages": [{"role": "user", "content": f"No. {seed % 5}"}], "max_tokens": 200}
        return answer(url, CHAT, body | {"seed": seed, "top_k": seed % 2 * 40})["choices"]

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(chat, range(48))) == [chat(seed) for seed in range(48)]


def test_requests_that_each_need_most_of_the_memory_all_fit_at_once():
    def complete(token):
        body = {"prompt": [token] * 1500, "max_tokens": 100, "ignore_eos": True}
        return answer(server.url, COMPLETE, body)["usage"]["total_tokens"]

    with serve(TINY, "--set", "kv_memory=600KB") as server, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(complete, range(50, 56))) == [1600] * 6
        assert metrics(server.url)["spanwise_kv_pages"] < 2 * 1500


@pytest.mark.parametrize(("path", "bulk"), [(COMPLETE, ENDLESS), (EXECUTE, ENDLESS_ROWS)])
def test_a_chat_goes_ahead_of_a_bulk_that_fills_the_memory(engine, path, bulk):
    expected = engine.run(g(user("Hello"), temperature=0, max_tokens=50)).text
    with serve(TINY, "--set", "kv_memory=4MB") as server, closing(send(server.url, path, bulk)):
        wait_for(server.url, lambda now: now["vllm:num_requests_waiting"] and now[RUNNING])
        for _ in range(3):
            done = answer(server.url, CHAT, {"messages": HELLO, "temperature": 0, "max_tokens": 50})
            assert done["choices"][0]["message"]["content"] == expected
        assert metrics(server.url)["vllm:num_requests_waiting"] > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish(number):
    body = {"prompt": "a", "n": 4, "max_tokens": 1900, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with serve(TINY) as server:
        with closing(send(server.url, COMPLETE, body)) as connection:
            response = connection.getresponse()
            server.process.send_signal(number)
            assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 4 * 1900
        assert server.process.wait(60) == 0


def test_draining_takes_no_new_work_and_has_an_end():
    with (
        serve(TINY, "--drain-seconds", "1", "--set", "kv_memory=16MB") as server,
        closing(send(server.url, COMPLETE, ENDLESS | {"stream": True})) as streamed,
        closing(send(server.url, "/health")) as idle,
    ):
        idle.getresponse().read()
        stream = streamed.getresponse()
        with closing(send(server.url, COMPLETE, ENDLESS)) as whole:
            wait_for(server.url, lambda now: now["spanwise_requests_in_progress"] == 2)
            server.process.terminate()
            assert idle.sock.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                call(server.url, "/health")
            last = [line for line in stream.read().split(b"\n") if line.startswith(b"data: {")][-1]
            cut = whole.getresponse()
            assert cut.status == 503
            assert json.loads(last[6:]) == json.loads(cut.read())
        assert server.process.wait(60) == 0


def test_draining_cuts_a_stream_that_is_behind():
    """Writing the logprobs takes longer than making the tokens, so there is always one to send."""
    with (
        serve(TINY, "--drain-seconds", "0", "--set", "kv_memory=16MB") as server,
        closing(send(server.url, COMPLETE, ENDLESS | {"stream": True, "logprobs": 20})) as streamed,
    ):
        stream = streamed.getresponse()
        stream.read(2_000_000)
        server.process.terminate()
        # More than the sockets' buffers hold.
        assert b'data: {"error"' in stream.read(20_000_000)[-200:]
        assert server.process.wait(60) == 0


def test_no_step_reads_the_checkpoint(url, tmp_path):
    folder, body = shutil.copytree(TINY, tmp_path / "model"), {"tokens": [50, 60, 70]}
    weights = folder / "model.safetensors"
    with serve(folder) as server:
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        logits = answer(server.url, "/v1/logits", body)["logits"]
    assert logits == answer(url, "/v1/logits", body)["logits"]


def test_the_counters_add_up_to_what_clients_were_told(url):
    before, told = metrics(url), Counter()
    prompt = {"messages": [{"role": "user", "content": uncached()}], "max_tokens": 7}
    for body in (prompt, prompt, prompt | {"model": "other"}):
        usage = answer(url, CHAT, body | {"ignore_eos": True})["usage"]
        told["spanwise_prompt_tokens_total"] += usage["prompt_tokens"]
        told["spanwise_cached_tokens_total"] += usage["prompt_tokens_details"]["cached_tokens"]
        told[GENERATED] += usage["completion_tokens"]
    call(url, CHAT, {})
    told[f'spanwise_requests_total{{route="{CHAT}",status="200"}}'] = 3
    told[f'spanwise_requests_total{{route="{CHAT}",status="400"}}'] = 1
    told[f'spanwise_first_token_seconds_count{{route="{CHAT}"}}'] = 3
    told[f'spanwise_request_seconds_bucket{{le="+Inf",route="{CHAT}"}}'] = 3
    after = wait_until_idle(url)
    assert {name: after[name] - before.get(name, 0) for name in told} == told


def test_the_metrics_are_what_prometheus_and_the_router_expect(url):
    answer(url, CHAT, {"messages": HELLO, "max_tokens": 1})
    response = call(url, "/metrics")
    assert response.getheader("Content-Type").startswith("text/plain")
    families = {family.name: family for family in text_string_to_metric_families(response.text)}
    for name in ("vllm:num_requests_waiting", RUNNING, "vllm:kv_cache_usage_perc"):
        assert families[name].type == "gauge"
        models = ["tiny", "other"] if "kv" in name else ["tiny", "other", "bert"]
        assert [s.labels["model_name"] for s in families[name].samples] == models
    for name in ("spanwise_request_seconds", "spanwise_first_token_seconds"):
        assert families[name].type == "histogram"
        samples = [sample for sample in families[name].samples if sample.labels["route"] == CHAT]
        buckets = [(float(s.labels["le"]), s.value) for s in samples if "le" in s.labels]
        [total] = [sample.value for sample in samples if sample.name.endswith("_count")]
        assert buckets[-1] == (float("inf"), total)
        assert all(list(column) == sorted(column) for column in zip(*buckets, strict=True))
