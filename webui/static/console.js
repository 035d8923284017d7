// What every page does around htmx's polling.

const offline = document.getElementById("offline");

document.addEventListener("htmx:before:request", (event) => {
  if (document.hidden) event.preventDefault();
});
document.addEventListener("htmx:after:request", (event) => {
  offline.hidden = event.detail.ctx.response.status < 500;
});
document.addEventListener("htmx:error", () => {
  offline.hidden = false;
});

// A pane that grows keeps its end in view, until the reader scrolls up from there.
for (const pane of document.querySelectorAll("[data-follow]")) {
  let end = 0;
  const follow = () => {
    const reading = pane.scrollTop < end - 8;
    end = pane.scrollHeight - pane.clientHeight;
    if (!reading) pane.scrollTop = end;
  };
  new MutationObserver(follow).observe(pane, { childList: true, characterData: true, subtree: true });
  new ResizeObserver(follow).observe(pane);
}

// Conversations are kept there.
document.getElementById("logout")?.addEventListener("submit", () => sessionStorage.clear());
