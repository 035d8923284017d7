"""The console in a real browser, against a real daemon and worker."""

import json
import subprocess
import sys

from tests.support.browser import open_console
from tests.support.daemon import running_daemon
from tests.support.models import real_gguf
from tests.support.needs import SMOLLM

MARKUP = "<b>bold</b><img src=x>"


def test_from_the_login_to_a_chat_and_a_stop(tmp_path):
    model = real_gguf(SMOLLM, "Q8_0")
    with running_daemon(tmp_path) as daemon, open_console(daemon.url) as console:
        page = console.page
        assert "NUMA node" in console.log_in(daemon.key)
        console.add_model(str(model), "team/smol")
        polling_leaves_the_user_alone(console)

        console.start_and_chat()
        a_reply_can_be_stopped(console)
        thinking_is_folded_above_the_answer(console)
        the_conversation_is_sent_whole_and_kept_as_text(console)
        a_refused_message_returns_to_the_composer(console)

        assert "ready" in console.open_model()
        snippet = [sys.executable, "-c", page.locator("#snippet").text_content()]
        assert subprocess.check_output(snippet, env=daemon.env | {"MOEBOX_API_KEY": daemon.key}).strip()
        console.stop_model()

        console.button("Remove…").click()
        console.button("Remove").click()
        console.wait_for(page.get_by_text("No models yet"))
        assert console.errors == []

        page.context.clear_cookies()
        page.wait_for_url("**/login")
        assert "401" in console.errors.pop()


def polling_leaves_the_user_alone(console):
    page = console.page
    page.get_by_label("Reference").fill("half/typed")
    console.button("Start and chat").focus()
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert page.evaluate("document.activeElement.textContent") == "Start and chat"
    assert page.get_by_label("Reference").input_value() == "half/typed"


def a_reply_can_be_stopped(console):
    console.set_sampling(temperature=0)
    console.send("Write a very long story about a dragon, in ten chapters.")
    console.page.locator(".assistant .text:not(:empty)").wait_for()
    console.page.keyboard.press("Escape")
    text, note = console.last_reply()
    assert text
    assert note.startswith("Stopped")
    console.button("New chat").click()


def thinking_is_folded_above_the_answer(console):
    """This model does not reason, so the stream is written here."""
    deltas = [{"reasoning_content": MARKUP}, {"content": "Yes."}]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas) + "data: [DONE]\n\n"
    console.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)
    assert console.ask("Well?")[0] == "Yes."
    assert not console.page.get_by_text(MARKUP).is_visible()
    console.page.get_by_text("Thinking", exact=True).locator("visible=true").click()
    assert console.page.get_by_text(MARKUP).is_visible()
    console.button("New chat").click()


def the_conversation_is_sent_whole_and_kept_as_text(console):
    page = console.page
    console.set_sampling(temperature=0, max_tokens=24)
    reply, note = console.ask("What is the capital of France? Answer in one word.")
    assert "Paris" in reply
    assert "tokens/s" in note
    with page.expect_request("**/v1/chat/completions") as request:
        console.ask(MARKUP)
    assert [turn["content"] for turn in request.value.post_data_json["messages"]][1:] == [reply, MARKUP]
    shown = page.get_by_role("article").all_inner_texts()
    page.reload()
    assert page.get_by_role("article").all_inner_texts() == shown
    assert MARKUP in shown[2]


def a_refused_message_returns_to_the_composer(console):
    page, too_long = console.page, "1 " * 5000
    console.send(too_long)
    assert "context" in page.get_by_role("alert").inner_text()
    assert page.get_by_label("Message").input_value() == too_long
    assert page.get_by_role("article").count() == 4
    assert "400" in console.errors.pop()
