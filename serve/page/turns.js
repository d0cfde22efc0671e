// How a turn is shown. It is { text, files, reply }, and a reply is
// { text, reasoning, html, note, error: { message, code } }.

const $ = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const isVideo = (file) => file.url.startsWith("data:video/");

const NEXT_STEPS = {
  context_length_exceeded: "Shorten the message, or move it to a new chat.",
  request_too_large: "Shorten the message or remove a picture, or move it to a new chat.",
  invalid_api_key: "Enter the key above, and retry.",
  invalid_media: "Remove that file, and send the message again.",
  vision_disabled: "Choose another model, or go on without pictures in a new chat.",
  unreachable: "Check that the server is running, and retry.",
};

function preview(file) {
  if (isVideo(file)) return element("span", { textContent: file.name });
  return element("img", { src: file.url, alt: file.name });
}

// An overflow's message goes on to say the same for programs.
function sentence(message) {
  return message[0].toUpperCase() + message.slice(1).replace(/(\. Please reduce .*|\.)?$/, ".");
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

async function copyWith(button, text) {
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = await copyText(text).then(() => "Copied", () => "Not copied");
  setTimeout(() => (button.textContent = label), 1500);
}

class TurnView {
  constructor(turn, { onAgain, onAfresh }) {
    this.turn = turn;
    this.node = $("turn").content.firstElementChild.cloneNode(true);
    this.part(".user").append(...turn.files.map(preview), turn.text);
    this.part(".again").onclick = onAgain;
    this.part(".afresh").onclick = onAfresh;
    this.part(".copy").onclick = ({ target }) => copyWith(target, turn.reply.text);
    this.part(".answer").onclick = ({ target }) => {
      if (target.matches("button")) copyWith(target, target.nextSibling.textContent);
    };
  }

  part(selector) {
    return this.node.querySelector(selector);
  }

  draw({ isLast, isBusy }) {
    const { text, reasoning, note, error } = this.turn.reply;
    const nextStep = isLast && NEXT_STEPS[error?.code];
    this.part(".reply").classList.toggle("busy", isBusy);
    this.part(".reply").ariaBusy = isBusy;
    this.part("details").hidden = !reasoning.trim();
    setText(this.part(".reasoning"), reasoning.trim());
    setText(this.part(".error"), [error && sentence(error.message), nextStep].filter(Boolean).join(" "));
    setText(this.part(".note"), note);
    setText(this.part(".again"), error ? "Retry" : "Regenerate");
    this.part(".copy").hidden = isBusy || !text;
    this.part(".again").hidden = isBusy || !isLast;
    this.part(".afresh").hidden = !error || !isLast;
    this.drawAnswer();
  }

  // The HTML is the server's, in which all of a reply's own markup is escaped.
  // Blocks that have not changed stay in place, and so does a selection in them.
  drawAnswer() {
    const { text, html } = this.turn.reply, answer = this.part(".answer");
    answer.classList.toggle("plain", html === null);
    if (html === null) setText(answer, text);
    else if (html !== this.html) {
      const { content } = element("template", { innerHTML: html });
      for (const pre of content.querySelectorAll("pre")) {
        const block = element("div", { className: "code" });
        pre.replaceWith(block);
        block.append(element("button", { textContent: "Copy code" }), pre);
      }
      const old = [...answer.childNodes], blocks = [...content.children];
      const changed = old.findIndex((node, index) => !node.isEqualNode(blocks[index] ?? null));
      const same = changed < 0 ? old.length : changed;
      old.slice(same).forEach((node) => node.remove());
      answer.append(...blocks.slice(same));
    }
    this.html = html;
  }
}

// The log stays at its end, however it or the page grows, until the reader scrolls up.
const scrolling = { follows: true, top: 0 };

function followLog() {
  const log = $("log"), isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  if (isAtEnd || log.scrollTop < scrolling.top) scrolling.follows = isAtEnd;
  scrolling.top = log.scrollTop;
}

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
  Object.assign(scrolling, { follows: true, top: $("log").scrollTop });
}

const resizes = new ResizeObserver(() => scrolling.follows && scrollToEnd());
resizes.observe($("log"));
resizes.observe($("turns"));
$("log").onscroll = followLog;
