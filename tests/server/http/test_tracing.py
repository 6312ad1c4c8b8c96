from prometheus_client import REGISTRY


def test_a_request_is_counted_by_its_pattern_or_mount_and_never_its_path(world):
    http = world.customer().http
    for path, route, status in [
        ("/v1/jobs/private", "/v1/jobs/{job_id}", "404"),
        ("/openai/v1/models", "/openai", "200"),
        ("/static/private", "/static", "404"),
        ("/v1/private", "unknown", "404"),
    ]:
        labels = {"method": "GET", "route": route, "status": status}
        before = REGISTRY.get_sample_value("gardu_http_requests_total", labels) or 0
        http.get(path)
        assert REGISTRY.get_sample_value("gardu_http_requests_total", labels) == before + 1, path


def test_a_request_keeps_its_own_id_only_if_that_is_safe_to_log(world):
    http = world.http(None)
    for given, is_kept in ("from-the-proxy", True), ("has a space", False), ("short", False):
        answer = http.get("/healthz", headers={"X-Request-Id": given})
        assert (answer.headers["X-Request-Id"] == given) == is_kept
