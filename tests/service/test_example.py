"""The retrieval service of examples/, behind a real server."""

from prometheus_client.parser import text_string_to_metric_families
from sentences import read_sentences

from tests.support.processes import ROOT, wait_until


def test_the_retrieval_service_searches_while_it_indexes(servers):
    server = servers.start(
        *("-m", "uvicorn", "--app-dir", ROOT / "examples", "--host", "127.0.0.1", "--port", "{port}"),
        "retrieval_service:app",
    )
    assert (server.get("/health"), server.get("/search?q=kitten")) == ({"ready": True}, [])
    assert server.get("/reindex", []) == {"status": 422}
    assert server.get("/reindex", [*read_sentences(99), "A cat sleeps on the sofa."]) == {"documents": 100}
    found = wait_until(lambda: server.get("/search?q=a+napping+kitten"), 60)
    assert (len(found), found[0]["text"]) == (8, "A cat sleeps on the sofa.")
    with server.open("/metrics") as response:
        families = {family.name: family for family in text_string_to_metric_families(response.read().decode())}
    calls = {sample.labels["resident"]: sample.value for sample in families["gpupool_resident_calls"].samples}
    assert calls["embedder"] - 100 == calls["index"] == calls["reranker"] >= 2
    server.stop()
    assert servers.output().count("the index now has 100 documents") == 1
    servers.wait_until_nothing_is_left()
