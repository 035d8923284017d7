"""A user at the console, in a real browser.

with open_console(url) as console:
    console.log_in(key)
    ...
"""

import contextlib
import re

from tests.support import needs

# Long enough for a real model to be downloaded and converted on a small machine. A failure ends the wait at once.
PATIENCE_MS = 20 * 60 * 1000


@contextlib.contextmanager
def open_console(url, **options):
    """Fails on leaving if a page logged an error, which a breach of the content security policy also does."""
    chromium = needs.program("chromium", "install your distribution's chromium package")
    playwright = needs.module("playwright.sync_api", "run `make test`")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        console = Console(browser.new_page(**options))
        console.page.goto(url)
        yield console
        assert console.errors == []


class Console:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def log_in(self, key):
        """Ends on the Machine page, and gives its text."""
        self.page.get_by_label("Admin key").fill(key)
        self.page.keyboard.press("Enter")
        self.wait_for(self.page.get_by_role("heading", name="Machine"))
        return self.page.get_by_role("main").inner_text()

    def download_the_offer(self):
        """From the Machine page of an empty appliance."""
        self.button(re.compile("^Download")).click()
        self.wait_for(self.button("Start and chat"))

    def add_model(self, ref, name=""):
        self.go_to("Models")
        self.page.get_by_label("Reference").fill(ref)
        self.page.get_by_label("Name").fill(name)
        self.button("Add").click()
        self.wait_for(self.button("Start and chat"))

    def start_and_chat(self):
        self.button("Start and chat").click()
        self.wait_for(self.button("Send", disabled=False))

    def set_sampling(self, **fields):
        """Adds fields to every chat request, as the page has no controls to make a reply repeatable or short."""
        self.page.route(
            "**/v1/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields)
        )

    def send(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def ask(self, text):
        """Gives the whole reply, and the note under it."""
        self.send(text)
        return self.last_reply()

    def last_reply(self):
        self.wait_for(self.button("Send"))
        reply = self.page.locator("article.assistant").last
        return reply.locator(".text").text_content(), reply.locator(".note").text_content()

    def open_model(self):
        """From a chat to its model's page. Gives the log."""
        self.page.get_by_role("link", name="Manage").click()
        return self.page.get_by_role("region", name="Log").inner_text()

    def stop_model(self):
        """On the model's page."""
        self.button("Stop").click()
        self.wait_for(self.page.get_by_role("status").get_by_text("Stopped"))

    def go_to(self, section):
        self.page.get_by_role("navigation", name="Main").get_by_role("link", name=section).click()

    def button(self, name, **state):
        return self.page.get_by_role("button", name=name, exact=True, **state)

    def wait_for(self, locator):
        """Fails with the page's own words if it shows an error first."""
        alert = self.page.get_by_role("alert")
        locator.or_(alert).first.wait_for(timeout=PATIENCE_MS)
        assert alert.all_inner_texts() == []
