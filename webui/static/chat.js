// The chat page. Whatever a person or a model wrote enters the page as text, never as markup.

const composer = document.getElementById("composer");
const transcript = document.getElementById("transcript");
const failure = document.getElementById("failure");
const { message, send, stop } = composer.elements;
const { model, csrf, login } = composer.dataset;

const storageKey = `chat ${location.pathname}`;
const saved = JSON.parse(sessionStorage.getItem(storageKey)) ?? { turns: [], draft: "" };
let turns = saved.turns; // each is {role, content, reasoning, note}
let streaming = null; // the AbortController of the reply that is arriving

function save() {
  try {
    sessionStorage.setItem(storageKey, JSON.stringify({ turns, draft: message.value }));
  } catch {
    report("The browser has no room to keep this conversation, so it will be lost when you leave the page.");
  }
}

function report(text) {
  failure.textContent = text;
  failure.hidden = !text;
}

function refreshControls() {
  send.disabled = document.getElementById("worker").dataset.state !== "ready";
  send.hidden = streaming !== null;
  stop.hidden = streaming === null;
  // A screen reader waits for the whole reply, and does not read it again at every token.
  transcript.ariaBusy = String(streaming !== null);
}

function draw({ role, content, reasoning, note }) {
  const article = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  article.className = role;
  article.ariaLabel = role === "user" ? "You" : model;
  article.querySelector(".text").textContent = content;
  article.querySelector(".thinking").hidden = !reasoning;
  article.querySelector(".thinking p").textContent = reasoning ?? "";
  article.querySelector(".note").textContent = note ?? "";
  return transcript.appendChild(article);
}

async function post(history, signal) {
  const response = await fetch(composer.action, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-CSRF-Token": csrf },
    body: JSON.stringify({
      model,
      messages: history.map(({ role, content }) => ({ role, content })),
      stream: true,
      stream_options: { include_usage: true },
    }),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401) location.assign(login);
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection ended before the reply did");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Fills `reply` from the stream. Until the server's own figures come, each chunk of text is counted as a token.
async function receive(response, reply, article) {
  const thinking = article.querySelector(".thinking");
  let pieces = 0;
  let firstAt, finish;
  for await (const { choices, usage, timings } of chunksOf(response)) {
    const { content: text, reasoning_content: thought } = choices[0]?.delta ?? {};
    finish ??= choices[0]?.finish_reason;
    // The thinking is open while it is all there is to read, and folds when the answer begins.
    if (thought) {
      if (!reply.reasoning) Object.assign(thinking, { hidden: false, open: true });
      reply.reasoning += thought;
      thinking.querySelector("p").append(thought);
    }
    if (text) {
      if (!reply.content) thinking.open = false;
      reply.content += text;
      article.querySelector(".text").append(text);
    }
    if (text || thought) {
      firstAt ??= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      if (seconds > 0.25) reply.note = `about ${Math.round(pieces / seconds)} tokens/s`;
      pieces += 1;
    }
    if (usage && timings) {
      const notes = [`${usage.completion_tokens} tokens`, `${timings.decode_tps.toFixed(1)} tokens/s`];
      if (finish === "length") notes.push("cut off at the token limit");
      reply.note = notes.join(" · ");
    }
    article.querySelector(".note").textContent = reply.note;
  }
}

async function ask(content) {
  const question = { role: "user", content };
  const reply = { role: "assistant", content: "", reasoning: "", note: "" };
  const history = [...turns, question];
  const articles = [draw(question), draw(reply)];
  articles[1].scrollIntoView({ block: "end" });
  message.value = "";
  report("");

  const written = () => reply.content || reply.reasoning;
  // Also runs when the page is left, since the rest of this function then never does.
  const keep = () => {
    if (written()) turns = [...history, reply];
    else message.value = [content, message.value].filter(Boolean).join("\n");
    save();
  };
  addEventListener("pagehide", keep);
  streaming = new AbortController();
  refreshControls();
  try {
    await receive(await post(history, streaming.signal), reply, articles[1]);
    if (!written()) report("The model ended its reply without writing anything.");
  } catch (error) {
    const stopped = streaming.signal.aborted;
    if (!stopped) report(`The reply failed: ${error.message}`);
    reply.note = [stopped ? "Stopped" : "Cut short", reply.note].filter(Boolean).join(" · ");
    articles[1].querySelector(".note").textContent = reply.note;
  }
  removeEventListener("pagehide", keep);
  // A question that got no answer goes back to the composer, so that the roles keep alternating.
  if (!written()) articles.forEach((article) => article.remove());
  keep();
  streaming = null;
  refreshControls();
}

let answered = Promise.resolve();

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  message.focus();
  if (message.value.trim() && !send.disabled && !streaming) answered = ask(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
stop.addEventListener("click", () => {
  streaming.abort();
  message.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") streaming?.abort();
});
// Polling may replace this button, so the document listens for it.
document.addEventListener("click", async (event) => {
  if (event.target.id !== "new-chat") return;
  streaming?.abort();
  await answered;
  turns = [];
  transcript.replaceChildren();
  report("");
  save();
  message.focus();
});
document.addEventListener("htmx:after:swap", refreshControls);
message.addEventListener("input", save);

turns.forEach(draw);
message.value = saved.draft;
refreshControls();
