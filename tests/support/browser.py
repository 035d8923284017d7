"""A user at the console, in a real browser.

with open_console(url) as console:
    console.log_in(key)
    ...
"""

import contextlib
import re
from pathlib import Path

from tests.support import needs

# Long enough for a real model to be downloaded and converted on a small machine. A failure ends the wait at once.
PATIENCE_MS = 20 * 60 * 1000
# Every name and address is this machine, so a test can pose as another, and no page can reach the internet.
ONLY_LOOPBACK = ["--host-resolver-rules=MAP * 127.0.0.1", "--no-proxy-server"]


@contextlib.contextmanager
def open_console(url, **options):
    """Fails on leaving if a page logged an error, which a breach of the content security policy also does."""
    chromium = needs.program("chromium", "install your distribution's chromium package")
    playwright = needs.module("playwright.sync_api", "run `make test`")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=ONLY_LOOPBACK) as browser,
    ):
        console = Console(browser.new_page(**options))
        console.page.set_default_timeout(120_000)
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
        self.wait_for(self.page.get_by_role("heading", name="Machine", exact=True))
        return self.page.get_by_role("main").inner_text()

    def download_the_offer(self):
        """From the Machine page of an empty appliance."""
        self.page.get_by_role("listitem").filter(has_text="Quick to try").get_by_role("button").click()
        self.wait_for(self.button("Start and chat"))

    def add_model(self, ref, name=""):
        self.go_to("Models")
        self.page.get_by_text("Add what you already have").click()
        self.page.get_by_label("Reference").fill(ref)
        self.page.get_by_label("Name (optional)").fill(name)
        self.button("Add").click()
        self.wait_for(self.button("Start and chat"))

    def start_and_chat(self):
        self.button("Start and chat").click()
        self.page.get_by_label("Message").or_(self.page.get_by_role("alert")).first.wait_for()
        self.wait_for_state("Ready")

    def set_sampling(self, temperature="", max_tokens=""):
        self.button("Options").click()
        self.page.get_by_label("Temperature").fill(str(temperature))
        self.page.get_by_label("Longest reply").fill(str(max_tokens))
        self.button("Done").click()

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
        """From a chat to its model's page, by way of its log, which it gives."""
        self.page.get_by_role("link", name="Manage").click()
        self.open_tab("Log")
        log = self.page.get_by_role("region", name="Log").inner_text()
        self.page.go_back()
        return log

    def stop_model(self):
        """On the model's page."""
        self.button("Stop").click()
        self.wait_for_state("Stopped")

    def wait_for_state(self, state):
        self.wait_for(self.page.get_by_role("status").get_by_text(state, exact=True))

    def go_to(self, section):
        self.page.get_by_role("navigation", name="Main").get_by_role("link", name=section).click()
        self.page.wait_for_load_state()

    def open_tab(self, tab):
        self.page.get_by_role("navigation", name="Model").get_by_role("link", name=tab).click()
        self.page.wait_for_load_state()

    def button(self, name, **state):
        return self.page.get_by_role("button", name=name, exact=True, **state)

    def confirm(self, label, within=None):
        (within or self.page).get_by_role("button", name=f"{label}…").click()
        self.button(label).click()

    def copy(self, within):
        """Presses a copy button, and gives what can then be pasted."""
        within.get_by_role("button", name=re.compile("^Cop")).first.click()
        self.page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
        self.page.keyboard.press("Control+V")
        return self.page.evaluate("() => { const field = document.activeElement; field.remove(); return field.value; }")

    def wait_for(self, locator):
        """Fails with the page's own words if it shows an error first."""
        alert = self.page.get_by_role("alert")
        locator.or_(alert).first.wait_for(timeout=PATIENCE_MS)
        assert alert.all_inner_texts() == []

    def audit(self):
        """No serious finding of axe's in either theme, and nothing wider than the window."""
        axe = needs.module("axe_playwright_python", "run `make test`")
        self.page.wait_for_load_state()
        self.page.evaluate(Path(axe.__file__).with_name("axe.min.js").read_text())
        for scheme, options in (("light", {}), ("dark", {"runOnly": ["color-contrast"]})):
            self.page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
            found = self.page.evaluate("options => axe.run({preload: false, ...options})", options)["violations"]
            serious = [each for each in found if each["impact"] in ("serious", "critical")]
            assert [
                (each["id"], node["html"], node["failureSummary"]) for each in serious for node in each["nodes"]
            ] == []
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
