import json
import pickle
import socket
import sys
import threading
import traceback
import zipfile
from dataclasses import replace

import pytest

import bench
from bench.errors import BenchError
from bench.inference.topics import predict_topics
from bench.models.llm.api_model import APIModel
from bench.models.llm.api_response import RANKING_FORMAT
from bench.scoring.ranking import get_tie_break_order
from tests.models.mock_server import MockResponse, build_completion, echo_prompt, run_mock_server
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    TOPICS,
    build_tiny_data,
    make_dialogue,
    make_query,
    train_tiny_model,
)

API_KEY = "sk-made-up-0123456789abcdefghij"
DATA = build_tiny_data(
    [make_dialogue("ant", "bee"), make_dialogue("cat", "dog"), make_dialogue("bee", "cat")],
    [make_dialogue("elk", "fox")],
)
RETRY_HEADERS = {"Retry-After": "0.01"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("BENCH_API_KEY", API_KEY)
    monkeypatch.setenv("BENCH_API_RETRIES", "2")
    with run_mock_server() as server:
        yield server


def build_api_model(server, task="topic", **overrides):
    return train_tiny_model(APIModel, DATA, task, **server.settings | overrides)


def build_queries(query_count):
    return [make_query([ANT], texts=[f"text {index}"]) for index in range(query_count)]


def capture_error_message(model, query_count=1):
    """Return the message of the `BenchError` from `model.predict`, and assert that its traceback omits `API_KEY`."""
    with pytest.raises(BenchError) as exc_info:
        model.predict(build_queries(query_count))
    assert API_KEY[-10:] not in "".join(traceback.format_exception(exc_info.value))
    return str(exc_info.value)


def test_ranking_lists_matched_topics_first_then_tie_break_order(server):
    server.set_responses("1. Dogs\n2. physics\n3. a bee\n4. dog")
    model = build_api_model(server)
    (output,) = predict_topics(model, DATA.valid.examples, TOPICS)
    remaining_topics = [topic for topic in get_tie_break_order(TOPICS).argsort() if topic not in (DOG, BEE)]
    assert output.topics == [DOG, BEE, *remaining_topics]
    assert model.usage_counts() == {
        **{"requests": 1, "cached": 0, "prompt_tokens": 20, "completion_tokens": 3, "empty": 0, "cut_off": 0},
        **{"topics_named": 4, "topics_inexact": 1, "topics_unmatched": 1},
    }
    expected_body = {
        "model": "mock-7b",
        "messages": 0,
        "max_tokens": 128,
        "temperature": 0,
        "response_format": RANKING_FORMAT,
    }
    assert server.request_bodies[0] | {"messages": 0} == expected_body


def test_reply_prompt_contains_only_first_topic_if_any(server):
    server.set_responses('You: "fine"')
    model = build_api_model(server, "reply", predict_batch_size=1)
    assert model.generate([make_query([ANT], target=[BEE]), make_query([ANT])], [(DOG, CAT), ()]) == ["fine", "fine"]
    conditioned_prompt, unconditioned_prompt = server.prompts
    assert "on this topic: dog\n" in conditioned_prompt
    assert "towards: bee" in conditioned_prompt
    assert "cat" not in conditioned_prompt
    assert "this topic" not in unconditioned_prompt
    assert "towards" not in unconditioned_prompt
    assert "Partner: hello" in unconditioned_prompt


def test_few_shot_examples_are_fixed_sample_of_training_split(server):
    for shot_count in (0, 2, 3):
        build_api_model(server, shots=shot_count, listed_topics=0).predict(build_queries(2))
        first_examples, second_examples = (prompt.split("\n\n")[1:-1] for prompt in server.prompts[-2:])
        assert first_examples == second_examples
        assert len(first_examples) == shot_count
    assert {example.rpartition(" ")[2] for example in first_examples} == {"bee", "dog", "cat"}
    build_api_model(server, "reply", shots=3).generate(build_queries(1), [()])
    assert "Partner: cat\nYour next message was: dog" in server.prompts[-1]
    assert not any("elk" in prompt or "fox" in prompt for prompt in server.prompts)


def test_training_rejects_more_shots_than_examples(server):
    with pytest.raises(BenchError, match="only 3 examples"):
        build_api_model(server, shots=4)


def test_ranking_prompt_sorts_topic_list_and_truncates_history(server):
    data = replace(DATA, topics=TOPICS[::-1], language="zh")
    train_tiny_model(APIModel, data, context_characters=4, **server.settings).predict(
        [make_query([ANT], texts=["一二三四五六"])]
    )
    assert "、".join(TOPICS) in server.prompts[0]
    assert "聊天记录：\n三四五六\n" in server.prompts[0]


def test_concurrent_requests_preserve_query_order(server):
    barrier = threading.Barrier(3, timeout=30)

    def echo_partner_text(prompt):
        barrier.wait()
        return prompt.partition("Partner: ")[2][:6]

    server.handle_prompt = echo_partner_text
    replies = build_api_model(server, "reply", predict_batch_size=3).generate(build_queries(6), [()] * 6)
    assert replies == [f"text {index}" for index in range(6)]


@pytest.mark.parametrize(
    ("response", "expected_reply", "is_truncated"),
    [
        (build_completion(None), "", False),
        (build_completion(None, refusal="I cannot help."), "", False),
        (build_completion(None, "content_filter"), "", False),
        (MockResponse(400, {"error": {"code": "content_filter"}}), "", False),
        (MockResponse(400, {"error": {"code": "invalid_prompt"}}), "", False),
        (
            MockResponse(403, {"error": {"message": "This model requires moderation. Your input was flagged"}}),
            "",
            False,
        ),
        (build_completion("**Sure**, a `boat`.<|im_end|>"), "Sure, a boat.", False),
        (build_completion("<think>hm</think> half a", "length"), "half a", True),
        (build_completion([{"type": "thinking", "thinking": []}, {"type": "text", "text": "parts"}]), "parts", False),
        (build_completion("broken \ud83d"), "broken ?", False),
        (build_completion(f"your key is {API_KEY}"), "your key is [key]", False),
    ],
)
def test_edge_case_responses_are_parsed_counted_and_cached(server, response, expected_reply, is_truncated):
    server.set_responses(response)
    model = build_api_model(server, "reply")
    assert [model.generate(build_queries(1), [()]) for _ in range(2)] == [[expected_reply]] * 2
    usage_counts = model.usage_counts()
    assert (usage_counts["requests"], usage_counts["cached"], len(server.request_bodies)) == (2, 1, 1)
    assert (usage_counts["empty"], usage_counts["cut_off"]) == (2 * (not expected_reply), 2 * is_truncated)


def test_client_retries_rate_limits_and_server_errors(server):
    server.set_responses(
        MockResponse(429, "slow down", RETRY_HEADERS), MockResponse(503, "<html>busy</html>", RETRY_HEADERS), "dog"
    )
    model = build_api_model(server)
    assert model.predict(build_queries(1)).scores[0, DOG] == 1
    assert (len(server.request_bodies), model.usage_counts()["requests"]) == (3, 1)


@pytest.mark.parametrize(
    ("response", "attempt_count", "expected_message"),
    [
        (MockResponse(401, f"Incorrect key {API_KEY}"), 1, "refused the key in BENCH_API_KEY (HTTP 401)"),
        (MockResponse(429, "no quota left", RETRY_HEADERS), 3, "no quota left. Check your quota"),
        (
            MockResponse(500, f"Bearer {API_KEY} or sk-***{API_KEY[-10:]} broke", RETRY_HEADERS),
            3,
            "HTTP 500: Bearer [key] or [key] broke",
        ),
        (MockResponse(404, {"error": {"message": "no such model"}}), 1, "no such model"),
        (MockResponse(400, "This model's maximum context length is 8 tokens"), 1, "Lower shots"),
        (MockResponse(400, "Use 'max_completion_tokens' instead"), 1, "reasoning_tokens=4000"),
        (MockResponse(307, "", {"Location": "/elsewhere"}), 1, "HTTP 307"),
        (
            MockResponse(200, f"<html>\x1b{API_KEY}</html>"),
            1,
            "returned no chat completion, but: <html> [key].",
        ),
        (MockResponse(200, {"error": "overloaded"}, RETRY_HEADERS), 3, "overloaded"),
        (build_completion("<think>hm", "length"), 1, "reasoning_tokens=4000"),
        (build_completion("", "length", reasoning="hm"), 1, "reasoning_tokens=4000"),
    ],
)
def test_failed_request_cancels_pending_requests_and_reports_cause(server, response, attempt_count, expected_message):
    server.set_responses(response)
    assert expected_message in capture_error_message(build_api_model(server, predict_batch_size=1), query_count=20)
    assert len(server.request_bodies) == attempt_count


def test_client_does_not_retry_refused_connection(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail(f"the client slept {seconds} s before a retry"))
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Without listen(), the port refuses connections.
        base_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1"
        message = capture_error_message(build_api_model(server, base_url=base_url))
    assert "cannot be reached" in message
    assert "refused" in message


def test_request_to_unresponsive_server_times_out(server, monkeypatch):
    monkeypatch.setenv("BENCH_API_TIMEOUT", "0.2")
    monkeypatch.setenv("BENCH_API_RETRIES", "0")
    release_event = threading.Event()
    server.handle_prompt = lambda prompt: str(release_event.wait(30))
    assert "raise BENCH_API_TIMEOUT" in capture_error_message(build_api_model(server))
    release_event.set()


def test_reasoning_model_request_uses_max_completion_tokens(server):
    build_api_model(server, reasoning_tokens=1000, extra_body='{"reasoning_effort": "low"}').predict(build_queries(1))
    assert server.request_bodies[0].keys() == {
        "model",
        "messages",
        "max_completion_tokens",
        "reasoning_effort",
        "response_format",
    }
    assert server.request_bodies[0]["max_completion_tokens"] == 1128


def test_client_requests_only_prompts_without_valid_cache_entry(server, tmp_path):
    server.set_responses("dog", "dog", MockResponse(404, "stop"), "dog")
    capture_error_message(build_api_model(server, predict_batch_size=1), query_count=4)
    model = build_api_model(server, predict_batch_size=2)
    model.predict(build_queries(4) * 2)
    assert len(server.request_bodies) == 5
    assert model.usage_counts().items() >= {"requests": 8, "cached": 6, "prompt_tokens": 160}.items()
    next((tmp_path / "cache").rglob("*.json")).write_text('{"text": "d')
    assert model.predict(build_queries(4)).scores[:, DOG].all()
    assert len(server.request_bodies) == 6


def test_cache_key_depends_only_on_base_url_and_request_body(server, monkeypatch):
    setting_variants = [{}, {"model": "other"}, {"max_tokens": 9}, {"shots": 1}, {"extra_body": {"seed": 1}}]
    for overrides in setting_variants:
        build_api_model(server, **overrides).predict(build_queries(1))
    with run_mock_server() as second_server:
        build_api_model(second_server).predict(build_queries(1))
    assert (len(server.request_bodies), len(second_server.request_bodies)) == (len(setting_variants), 1)
    # `second_server` is stopped, so only a cache hit can succeed.
    monkeypatch.setenv("BENCH_API_KEY", "another-key")
    assert build_api_model(second_server, predict_batch_size=1).predict(build_queries(1)).scores[0, ANT] == 1


def test_client_sends_only_bench_api_key_and_does_not_pickle_it(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: for-openai\nAuthorization: for-openai")
    model = build_api_model(server)
    model.predict(build_queries(1))
    assert server.request_headers[-1]["Authorization"] == f"Bearer {API_KEY}"
    pickled_model = pickle.dumps(model)
    assert API_KEY.encode() not in pickled_model
    monkeypatch.delenv("BENCH_API_KEY")
    loaded_model = pickle.loads(pickled_model)
    loaded_model.predict(build_queries(2))
    assert "Authorization" not in server.request_headers[-1]
    assert loaded_model.usage_counts()["requests"] == 2
    assert not any("for-openai" in str(headers) for headers in server.request_headers)


@pytest.mark.parametrize(("suffix", "value"), [("KEY", f"{API_KEY}\nmore"), ("TIMEOUT", "soon"), ("RETRIES", "-1")])
def test_invalid_environment_variable_error_names_variable(server, monkeypatch, suffix, value):
    monkeypatch.setenv(f"BENCH_API_{suffix}", value)
    assert f"BENCH_API_{suffix}" in capture_error_message(build_api_model(server))


def test_base_url_and_model_have_no_default(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.settings["base_url"])
    with pytest.raises(BenchError, match="no default"):
        train_tiny_model(APIModel, DATA)
    for name, value in server.settings.items():
        with pytest.raises(BenchError, match="no default"):
            APIModel.build_settings("cpu", {name: value})


@pytest.mark.parametrize(
    "url_template",
    ["http://me:secret@{}/v1", "http://{}/v1?key=secret", "{}/secret", "ftp://{}", "http://{}secret", "http://["],
)
def test_invalid_base_url_error_omits_url(server, url_template):
    base_url = url_template.format(f"127.0.0.1:{server.server_port}")
    with pytest.raises(BenchError, match="base_url") as exc_info:
        APIModel.build_settings("cpu", server.settings | {"base_url": base_url})
    assert "secret" not in str(exc_info.value)


def test_missing_openai_error_names_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    assert "[api]" in capture_error_message(build_api_model(server))


def test_partially_failed_run_stores_scores_but_not_api_key(server, tmp_path, capfd):
    dataset_paths, output_directory = [tmp_path / "allowed.jsonl", tmp_path / "refused.jsonl"], tmp_path / "out"
    for dataset_path in dataset_paths:
        with dataset_path.open("w") as file:
            for index, topic in enumerate(TOPICS[:2] * 10):
                turn = {"text": f"the {dataset_path.stem} {topic} {index}", "topics": [topic]}
                print(json.dumps({"turns": [turn | {"speaker": speaker} for speaker in "aba"]}), file=file)
    overrides = {f"llm-api.{name}": value for name, value in server.settings.items()}
    options = {"tasks": "topic,reply", "profile": "cpu", "device": "cpu", "jobs": 1, "out": output_directory}
    unauthorized_response = MockResponse(401, f"bad key {API_KEY}")
    server.handle_prompt = lambda prompt: unauthorized_response if "refused" in prompt else echo_prompt(prompt)
    with pytest.raises(BenchError, match="refused the key") as exc_info:
        bench.run("llm-api", dataset_paths, changes=overrides, **options)
    scores = exc_info.value.results.scores.query("model == 'llm-api'")

    completed_prompts = [prompt for prompt in server.prompts if "allowed" in prompt]
    assert len(set(completed_prompts)) == len(completed_prompts)
    assert set(scores.dataset) == {"allowed"}
    assert scores.set_index("metric")["mean"][["hit@1", "topic_rate"]].tolist() == [1, 1]
    (variant,) = set(scores.variant)
    assert "model=mock-7b" in variant
    conversation = {"turns": [{"speaker": "a", "text": "a bee", "topics": ["bee"]}]}
    assert bench.load(output_directory, "llm-api", variant=variant, device="cpu").reply(conversation).endswith("bee")
    file_contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    file_contents += [zipfile.ZipFile(path).read("model.pkl") for path in tmp_path.rglob("checkpoint.zip")]
    assert not any(API_KEY.encode() in content for content in [*file_contents, str(capfd.readouterr()).encode()])


def test_prompt_template_replaces_fields_once_and_keeps_other_braces(server):
    server.set_responses("bee")
    model = build_api_model(server, topic_prompt='{path} | {conversation} | {count} as {"topics": []}')
    model.predict([make_query([ANT], texts=["say {path}"])])
    assert server.prompts == ['ant | Partner: say {path} | 10 as {"topics": []}']


def test_reply_template_receives_predicted_topic(server):
    server.set_responses("hello")
    build_api_model(server, "reply", reply_prompt="Talk about {topic}.").generate(build_queries(1), [[DOG, CAT]])
    assert server.prompts[-1] == "Talk about dog."


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"topic_prompt": "{conversaton}"}, "Did you mean 'conversation'"),
        ({"topic_prompt": "prompt.txt"}, "the same for every query"),
        ({"reply_prompt": "{topic}", "shots": 1}, "has no {examples}"),
    ],
)
def test_invalid_prompt_template_is_rejected(overrides, expected_message):
    with pytest.raises(BenchError, match=expected_message):
        APIModel.build_settings("cpu", overrides)
