// What lies outside the page: the server, the browser's storage, files and the clipboard.

class Failure extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const server = {
  key: "",

  // Paths are relative, so that a proxy may serve all this under a prefix.
  async request(path, body, signal) {
    if (/[^ -~]/.test(this.key)) throw new Failure("The API key is not valid", "invalid_api_key");
    const headers = { "content-type": "application/json", "x-api-key": this.key };
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(path, options).catch(() => {
      throw new Failure("The server cannot be reached", "unreachable");
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({})); // a proxy's own answer is no JSON
    if (error?.message) throw new Failure(error.message, error.code);
    const code = response.status === 413 ? "request_too_large" : "unreachable";
    throw new Failure(`The server answered with status ${response.status}`, code);
  },

  async chatModels() {
    const { data } = await (await this.request("v1/models")).json();
    const known = data.filter((model) => model.task === "generate");
    return [...known, ...data.filter((model) => !model.task)];
  },

  async markdown(text) {
    return (await (await this.request("markdown", { text })).json()).html;
  },

  async *chat(fields, signal) {
    const body = { ...fields, stream: true, stream_options: { include_usage: true } };
    const response = await this.request("v1/chat/completions", body, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; (read = await reader.read().catch(() => ({}))).value; ) {
      const events = (rest + read.value).split("\n\n");
      rest = events.pop();
      for (const event of events) {
        if (event === "data: [DONE]") return;
        if (!event.startsWith("data: ")) continue;
        const chunk = JSON.parse(event.slice(6));
        if (chunk.error) throw new Failure(chunk.error.message, chunk.error.code);
        yield chunk;
      }
    }
    throw new Failure("The connection was lost", "unreachable");
  },
};

// Texts go in Web Storage, which has them at once. Pictures need IndexedDB's room.
const storage = {
  name: `jaxinfer${location.pathname}`,
  onFailure() {},

  // Keeps the value if it is given one, and returns what is kept.
  text(area, name, value) {
    try {
      if (value) window[area].setItem(this.name + name, value);
      if (value === "") window[area].removeItem(this.name + name);
      return window[area].getItem(this.name + name) ?? "";
    } catch {
      this.onFailure();
      return "";
    }
  },

  async chat(value) {
    const outcome = (request) => new Promise((resolve, reject) => {
      request.onsuccess = request.oncomplete = () => resolve(request.result);
      request.onerror = request.onabort = () => reject(request.error);
    });
    try {
      this.opened ??= outcome(Object.assign(indexedDB.open(this.name), {
        onupgradeneeded: (event) => event.target.result.createObjectStore("chat"),
      }));
      const transaction = (await this.opened).transaction("chat", value ? "readwrite" : "readonly");
      if (!value) return await outcome(transaction.objectStore("chat").get(0));
      transaction.objectStore("chat").put(value, 0);
      transaction.commit();
      await outcome(transaction);
    } catch {
      this.onFailure();
    }
  },
};

const readFile = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve({ name: file.name, url: reader.result });
  reader.onerror = () => reject(new Failure(`${file.name} cannot be read.`));
  reader.readAsDataURL(file);
});

// Without TLS, a page on another machine has only the older way.
async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement, holder = document.createElement("textarea");
  holder.value = text;
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!isCopied) throw new Failure("The browser does not allow copying");
}
