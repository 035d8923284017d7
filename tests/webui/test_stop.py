"""The console as the owner: its stop holds, and its chat is the admin key's."""

from appliance.web import gateway
from tests.webui.reading import MODEL, NAME, post, press, words


def test_a_stop_holds_until_the_owner_lets_requests_load_the_model(owner, services, model_file):
    def can_chat():
        return 'data-answers="true"' in owner.get(f"/chat/{NAME}").text

    assert can_chat()
    post(owner, f"/stop/{NAME}", {})
    assert not can_chat() and "no request loads it" in words(owner.get(MODEL))
    press(owner, MODEL, "Let requests load it")
    assert can_chat() and not services.models.get(NAME).should_run


def test_a_session_is_the_same_tenant_as_the_admin_key(owner, services, model_file, monkeypatch):
    monkeypatch.setattr(gateway, "_answer", lambda trip, *_, **__: gateway.Response(trip.tenant))
    with owner.session_transaction() as session:
        by_session = {"X-CSRF-Token": session["csrf_token"]}
    by_keys = [{"x-api-key": key} for key in (services.keys.admin_key(), services.keys.create("guest").key)]
    answers = [owner.post("/v1/completions", json={"model": NAME}, headers=each) for each in (by_session, *by_keys)]
    assert [each.status_code for each in answers] == [200] * 3
    assert answers[0].data == answers[1].data != answers[2].data
