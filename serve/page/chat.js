// The conversation, and the controls around it.

const DRAW_MS = 100, SAVE_MS = 1000;
const RENDER_PAUSE = 5; // times as long as the last rendering took, which the model must wait for

let views = [], attached = [], models = [];
let running = null; // { view, controller }
const tabs = new BroadcastChannel(storage.name);

function draw() {
  for (const view of views) view.draw({ isLast: view === views.at(-1), isBusy: view === running?.view });
  setText($("send"), running ? "Stop" : "Send");
  $("attached").replaceChildren(...attached.map((file) => {
    const item = element("li"), remove = element("button", { textContent: "×", ariaLabel: `Remove ${file.name}` });
    remove.onclick = () => setDraft($("prompt").value, attached.filter((other) => other !== file));
    item.append(preview(file), remove);
    return item;
  }));
}

// A reply that is still coming is kept as one that has been stopped, as a reload would stop it.
async function save() {
  const turns = views.map(({ turn }) => (
    turn === running?.view.turn ? { ...turn, reply: { ...turn.reply, note: "Stopped" } } : turn
  ));
  await storage.chat({ turns, attached });
  tabs.postMessage("saved");
}

async function restore({ isReload }) {
  const kept = await storage.chat();
  if (!kept || running) return;
  attached = kept.attached;
  setTurns(kept.turns);
  const last = kept.turns.at(-1)?.reply;
  if (isReload && last?.note === "Stopped") await keepRendered(last, () => true).then(draw);
}

function setTurns(turns) {
  const actions = { onAgain: askAgain, onAfresh: moveToNewChat };
  views = turns.map((turn) => views.find((view) => view.turn === turn) ?? new TurnView(turn, actions));
  $("turns").replaceChildren(...views.map((view) => view.node));
  draw();
}

function setDraft(text, files) {
  storage.text("localStorage", "prompt", ($("prompt").value = text));
  attached = files;
  draw();
  save();
}

const isUnanswered = ({ reply }) => reply.error && !reply.text;
const isDraftOf = (turn) => $("prompt").value.trim() === turn.text;

function messagesFor(turns) {
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  for (const { text, files, reply } of turns.filter((turn) => !isUnanswered(turn))) {
    const parts = files.map((file) => {
      const type = isVideo(file) ? "video_url" : "image_url";
      return { type, [type]: { url: file.url } };
    });
    messages.push({ role: "user", content: parts.length ? [...parts, { type: "text", text }] : text });
    // Also if it is empty, as many templates want the roles to alternate.
    messages.push({ role: "assistant", content: reply.text, reasoning_content: reply.reasoning || undefined });
  }
  return messages.slice(0, -1);
}

// Renders the text as it grows. If the server cannot, it is shown as it is.
async function keepRendered(reply, isOver) {
  for (let rendered = "", pause = 0; !isOver() || rendered !== reply.text; ) {
    const began = performance.now();
    if (rendered !== reply.text) reply.html = await server.markdown((rendered = reply.text)).catch(() => null);
    if (reply.html === null) return;
    pause = began + Math.max(DRAW_MS, RENDER_PAUSE * (performance.now() - began));
    while (!isOver() && performance.now() < pause) await new Promise((go) => setTimeout(go, 20));
  }
}

async function receive(reply, fields, signal, onStage) {
  let ending = "";
  for await (const { choices, timings } of server.chat(fields, signal)) {
    const { delta = {}, finish_reason } = choices[0] ?? {};
    reply.reasoning += delta.reasoning_content ?? "";
    reply.text += delta.content ?? "";
    onStage(reply.text ? "Writing" : reply.reasoning ? "Thinking" : "Reading the prompt");
    if (finish_reason === "length") ending = ", cut off at the limit";
    if (timings) return `${timings.predicted_n} tokens, ${timings.predicted_per_second.toFixed(1)} tokens/s${ending}`;
  }
  return "";
}

async function ask(earlier, text, files) {
  const reply = { text: "", reasoning: "", html: "", note: "" }, turn = { text, files, reply };
  setTurns([...earlier, turn]);
  const own = (running = { view: views.at(-1), controller: new AbortController() });
  const fields = {
    model: $("model").value || undefined,
    messages: messagesFor([...earlier, turn]),
    temperature: $("temperature").value ? $("temperature").valueAsNumber : undefined,
  };
  const began = performance.now();
  let stage = "Waiting for the model", isOver = false;
  const tick = () => {
    reply.note = `${stage}… ${Math.floor((performance.now() - began) / 1000)} s`;
    own.view.draw({ isLast: true, isBusy: true });
  };
  const timers = [setInterval(tick, DRAW_MS), setInterval(save, SAVE_MS)];
  const rendering = keepRendered(reply, () => isOver);
  tick();
  draw();
  save();
  scrollToEnd();
  $("prompt").focus();

  try {
    reply.note = await receive(reply, fields, own.controller.signal, (next) => (stage = next));
  } catch ({ message, code }) {
    reply.note = own.controller.signal.aborted ? "Stopped" : "";
    if (!reply.note) reply.error = { message, code };
  }
  isOver = true;
  timers.forEach(clearInterval);
  if (running === own) running = null;
  if (isUnanswered(turn) && !$("prompt").value && !attached.length) {
    turn.isInDraft = true;
    setDraft(text, files);
  }
  if (reply.error) scrollToEnd();
  if (reply.error?.code !== "unreachable") listModels(); // one may have loaded, or the key be wrong
  draw();
  await rendering;
  draw();
  save();
}

function send() {
  const text = $("prompt").value.trim(), files = attached;
  if (running || !(text || files.length) || !checkSettings()) return;
  const earlier = views.map((view) => view.turn).filter((turn) => !turn.isInDraft);
  ask(earlier, text, files);
  setDraft("", []);
}

function askAgain() {
  const earlier = views.map((view) => view.turn), turn = earlier.pop();
  if (running || !checkSettings()) return;
  if (turn.isInDraft && isDraftOf(turn)) return send();
  ask(earlier, turn.text, turn.files);
}

function startOver(text, files) {
  running?.controller.abort();
  running = null;
  setTurns([]);
  setDraft(text, files);
  $("prompt").focus();
}

function moveToNewChat() {
  const { turn } = views.at(-1), hasDraft = $("prompt").value || attached.length;
  startOver(hasDraft ? $("prompt").value : turn.text, hasDraft ? attached : turn.files);
}

async function attach(files) {
  try {
    const read = await Promise.all([...files].map(readFile));
    setDraft($("prompt").value, [...attached, ...read]);
  } catch ({ message }) {
    setText($("notice"), message);
  }
  $("files").value = "";
  $("prompt").focus();
}

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("toggle").ariaExpanded = isShown;
}

function checkSettings() {
  if (!$("settings").checkValidity()) showSettings(true);
  return $("settings").reportValidity();
}

// A model that has not loaded yet may turn out to take pictures.
function showModel() {
  const model = models.find((its) => its.id === $("model").value);
  $("attach").hidden = !model || model.input_modalities?.includes("image") === false;
}

async function listModels() {
  const key = server.key, slow = setTimeout(() => setText($("notice"), "The server is starting…"), 1000);
  const found = await server.chatModels().catch((failure) => failure);
  clearTimeout(slow);
  if (key !== server.key) return;
  const needsKey = found.code === "invalid_api_key";
  if (!needsKey && $("login").contains(document.activeElement)) $("prompt").focus();
  $("login").hidden = !needsKey;
  $("key").ariaInvalid = needsKey && key !== "";
  setText($("key-note"), key ? "This key is wrong." : "This server needs its API key.");
  if (found instanceof Error) return setText($("notice"), needsKey ? "" : `${found.message}.`);
  setText($("notice"), found.length ? "" : "This server has no model that can chat.");
  const chosen = $("model").value || storage.text("localStorage", "model");
  const short = (id) => id.split("/").at(-1); // a phone has no room for a Hub id's owner
  const label = (id) => (found.some((its) => its.id !== id && short(its.id) === short(id)) ? id : short(id));
  $("model").replaceChildren(...found.map(({ id }) => new Option(label(id), id, false, id === chosen)));
  models = found;
  showModel();
}

storage.onFailure = () => setText($("notice"), "This browser cannot keep the conversation.");
for (const id of ["prompt", "system", "temperature"]) {
  $(id).value ||= storage.text("localStorage", id);
  $(id).oninput = () => storage.text("localStorage", id, $(id).value);
}
$("key").value = server.key = storage.text("sessionStorage", "key");
$("key").oninput = () => storage.text("sessionStorage", "key", (server.key = $("key").value.trim()));
$("key").onchange = listModels;
for (const form of document.forms) form.onsubmit = (event) => event.preventDefault();
$("login").querySelector("button").onclick = listModels;
$("model").onchange = () => {
  storage.text("localStorage", "model", $("model").value);
  showModel();
};
$("toggle").onclick = () => showSettings($("settings").hidden);
$("clear").onclick = () => startOver("", []);
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files);
$("send").onclick = ({ detail: clicks }) => {
  $("prompt").focus();
  if (clicks > 1) return; // the first has turned it into the other button
  if (running) running.controller.abort();
  else send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("prompt").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (files.length && !types.includes("text/plain") && !$("attach").hidden) attach(files);
};
tabs.onmessage = () => restore({ isReload: false });
addEventListener("pagehide", () => running && save());
restore({ isReload: true });
listModels();
