"""What `llm-api` accepts as an answer, and what it caches."""

import json

import pytest

import bench
from bench.models.llm.api_model import APIModel
from bench.runs.planning.variants import VariantRequest
from tests.data.markup import MODEL_MARKUP_TEMPLATES
from tests.helpers import run_in_process
from tests.models.mock_server import MockResponse, build_completion
from tests.models.test_llm_api import RETRY_HEADERS, build_api_model, build_queries, capture_error_message
from tests.models.test_llm_api import server as server
from tests.models.tiny_data import ANT, BEE, CAT, DOG, make_query

RANKING = "1. dog\n2. bee\n3. cat"


def add_fields(response, **fields):
    return MockResponse(200, response.body | fields, RETRY_HEADERS)


def test_markup_does_not_change_ranking(server):
    responses = [template.replace("ANSWER", RANKING) for template in MODEL_MARKUP_TEMPLATES]
    responses += [
        f"**Answer:** {RANKING}",
        "Topics: - dog\n- bee\n- cat",
        "1️⃣ dog\n2️⃣ bee\n3️⃣ cat",
        '{"topics": ["**dog**", "bee", "cat", "',
        '```json\n["dog", "bee", "cat"]\n```\nI hope that helps.',
    ]
    server.set_responses(*responses)
    scores = build_api_model(server, predict_batch_size=1).predict(build_queries(len(responses))).scores
    for response, row in zip(responses, scores, strict=True):
        assert (-row).argsort()[: (row > 0).sum()].tolist() == [DOG, BEE, CAT], response


@pytest.mark.parametrize(
    "response",
    [
        add_fields(build_completion("1. cat", "error")),
        add_fields(build_completion("1. cat", "insufficient_system_resource")),
        add_fields(build_completion("1. cat"), error={"code": 502}),
        add_fields(build_completion(""), choices=[]),
    ],
)
def test_failed_completion_is_retried_and_never_cached(server, tmp_path, response):
    server.set_responses(response)
    assert "a failed completion" in capture_error_message(build_api_model(server))
    assert not list(tmp_path.glob("cache/llm-api/*/*"))
    server.set_responses(response, "dog")
    assert build_api_model(server).predict(build_queries(1)).scores[0, DOG] == 1


def test_cache_entry_of_release_0_2_0_is_requested_again(server, tmp_path):
    server.set_responses("dog")
    build_api_model(server).predict(build_queries(1))
    entry = {"text": "cat", "cut_off": False, "prompt_tokens": 20, "completion_tokens": 1}
    next(tmp_path.glob("cache/llm-api/*/*")).write_text(json.dumps(entry))
    assert build_api_model(server).predict(build_queries(1)).scores[0, DOG] == 1


def test_cache_is_valid_only_for_served_model_version(server):
    cached_counts = []
    for version, name, topic in ("a", "dog", DOG), ("a", "dog", DOG), ("b", "bee", BEE):
        server.set_responses(add_fields(build_completion(name), model="mock", system_fingerprint=version))
        model = build_api_model(server)
        assert model.predict(build_queries(4)).scores[:, topic].all()
        cached_counts.append(model.usage_counts()["cached"])
    assert cached_counts == [0, 3, 0]


def test_repeated_command_notices_other_weights(server, tmp_path):
    changes = {f"llm-api.{name}": value for name, value in server.settings.items()}
    for version in "ab":
        topic = bench.export("demo", profile="quick")["path"].explode().dropna().unique()["ab".index(version)]
        server.set_responses(add_fields(build_completion(topic), system_fingerprint=version))
        run_in_process("llm-api", "demo", changes=changes, test_dialogues=1, cases=False, out=tmp_path / "out")
        (path,) = tmp_path.glob("out/runs/*/*/*/llm-api/*/*/predictions.jsonl")
        assert {json.loads(line)["topics"][0] for line in path.read_text().splitlines()} == {topic}


def test_structured_output_is_dropped_once_server_rejects_it(server):
    server.set_responses(MockResponse(400, "unknown field"), "dog")
    assert build_api_model(server, predict_batch_size=1).predict(build_queries(2)).scores[:, DOG].all()
    assert ["response_format" in body for body in server.request_bodies] == [True, False, False]


def test_truncated_prompt_stops_run(server):
    server.set_responses(add_fields(build_completion("dog"), usage={"prompt_tokens": 512}))
    with pytest.raises(bench.BenchError, match=r"only 512 tokens.*context length"):
        build_api_model(server).predict([make_query([ANT], texts=["a " * 900])])


def test_sweep_takes_required_settings_from_set(server):
    request = VariantRequest(
        APIModel, "cpu", changes={"base_url": server.settings["base_url"]}, sweep={"model": ["a", "b"]}
    )
    request.validate_settings()
    assert [variant.changes["model"] for variant in request.list_variants("topic", "")] == ["a", "b"]
