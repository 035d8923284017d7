import contextlib
import re

import pytest

import webui
from appliance.access import LOGIN_WINDOW_SECONDS, WRONG_LOGINS, LoginThrottle
from appliance.errors import Throttled
from appliance.services import Services
from appliance.web.app import create_app
from appliance.workers.process import ProcessRuntime

KEY = "the-admin-key"
PUBLIC = {"/health", "/login", "/assets/<path:filename>"}
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


@pytest.fixture
def make_app(home, store):
    def make(key=KEY):
        app = create_app(services, key, "secret")
        webui.register(app, services)
        return app

    with contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services:
        yield make


@pytest.fixture
def browser(make_app):
    browser = make_app().test_client()
    assert browser.post("/login", data={"key": KEY}).status_code == 303
    return browser


def csrf(browser):
    with browser.session_transaction() as session:
        return {"X-CSRF-Token": session["csrf_token"]}


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"x-api-key": "é"}, {"x-api-key": ""}])
def test_every_route_but_health_and_the_login_needs_a_key(make_app, headers):
    app = make_app()
    rules = {rule.rule for rule in app.url_map.iter_rules()}
    assert rules > PUBLIC
    paths = {re.sub("<[^>]+>", "x", rule) for rule in rules - PUBLIC}
    for path in (*paths, "/nowhere", "/api/v1/nowhere", "/v1", "/health/", "/api/v1//models", "/static/x"):
        for method in METHODS:
            assert app.test_client().open(path, method=method, headers=headers).status_code == 401, (method, path)
    assert app.test_client().get("/health").status_code == app.test_client().get("/login").status_code == 200


@pytest.mark.parametrize("headers", [{"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}])
def test_the_key_opens_both_apis(make_app, headers):
    client = make_app().test_client()
    assert client.get("/api/v1/models", headers=headers).json == []
    assert client.get("/v1/models", headers=headers).json == {"object": "list", "data": []}


def test_each_caller_is_refused_in_its_own_form(make_app):
    client, page = make_app().test_client(), {"Accept": "text/html"}
    assert client.get("/v1/models", headers=page).json["error"]["code"] == "invalid_api_key"
    assert client.get("/api/v1/models", headers=page).mimetype == "application/problem+json"
    assert client.get("/", headers=page).location == "/login"
    assert client.get("/", headers={"HX-Request": "true"}).headers["HX-Redirect"] == "/login"
    policy = client.get("/nowhere").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_a_session_changes_nothing_without_its_token_or_from_another_site(browser):
    def post(**headers):
        return browser.post("/v1/completions", json={"model": "none"}, headers=headers).status_code

    assert browser.get("/api/v1/models").status_code == 200
    assert post(**csrf(browser), Origin="http://localhost") == 404
    assert post() == post(**{"X-CSRF-Token": "wrong"}) == 403
    for origin in ("http://elsewhere.example", "http://localhost:1", "null"):
        assert post(**csrf(browser), Origin=origin) == 403
        assert browser.post("/login", data={"key": KEY}, headers={"Origin": origin}).status_code == 403


def test_a_session_survives_a_restart_but_not_a_new_key_or_a_logout(make_app, browser):
    cookie = browser.get_cookie(browser.application.config["SESSION_COOKIE_NAME"])
    assert cookie.http_only and cookie.same_site == "Lax" and KEY not in cookie.value
    for key, status in ((KEY, 200), ("another", 401)):
        later = make_app(key).test_client()
        later.set_cookie(cookie.key, cookie.value)
        assert later.get("/api/v1/models").status_code == status
    browser.post("/logout", headers=csrf(browser))
    assert browser.get("/api/v1/models").status_code == 401


def test_wrong_logins_are_throttled(make_app):
    client = make_app().test_client()
    statuses = [client.post("/login", data={"key": key}).status_code for key in (*["wrong"] * WRONG_LOGINS, KEY)]
    assert statuses == [401] * WRONG_LOGINS + [429]


def test_the_throttle_is_for_one_address_and_passes():
    now = 0
    throttle = LoginThrottle(lambda: now)
    for _ in range(WRONG_LOGINS):
        throttle.attempt("a", correct=False)
    throttle.attempt("b", correct=True)
    with pytest.raises(Throttled, match=f"in {LOGIN_WINDOW_SECONDS} seconds"):
        throttle.attempt("a", correct=True)
    now = LOGIN_WINDOW_SECONDS
    throttle.attempt("a", correct=True)
