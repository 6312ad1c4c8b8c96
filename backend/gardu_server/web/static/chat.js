// The playground. What a model says is only ever text.
import { call } from "./api.js";

const panel = document.querySelector("[data-chat]");
let messages = [];
let asking;

function bubble(role, text) {
  const line = Object.assign(document.createElement("p"), { className: role, textContent: text });
  return panel.querySelector(".talk").appendChild(line);
}

async function* events(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (/^data: *\{/.test(line)) yield JSON.parse(line.slice(5));
  }
}

async function send(event) {
  event.preventDefault();
  const { prompt, model, system, max_tokens } = event.target.elements;
  const button = event.target.querySelector("button");
  const question = { role: "user", content: prompt.value };
  const opening = system.value ? [{ role: "system", content: system.value }] : [];
  const request = { model: model.value, messages: [...opening, ...messages, question], stream: true };
  if (max_tokens.value) request.max_tokens = Number(max_tokens.value);
  bubble("user", prompt.value);
  const reply = bubble("assistant", "");
  const { signal } = (asking = new AbortController());
  [prompt.value, button.disabled] = ["", true];
  try {
    const answer = await call("POST", "/ui/openai/v1/chat/completions", JSON.stringify(request), signal);
    for await (const chunk of events(answer)) {
      if (chunk.error) throw new Error(chunk.error.message);
      reply.append(chunk.choices?.[0]?.delta?.content ?? "");
      reply.parentNode.scrollTop = reply.parentNode.scrollHeight;
    }
    messages.push(question, { role: "assistant", content: reply.textContent });
  } catch (error) {
    if (!signal.aborted) {
      Object.assign(reply, { className: "error", textContent: error.message });
      prompt.value ||= question.content;
    }
  }
  button.disabled = false;
}

panel?.addEventListener("submit", send);
panel?.addEventListener("reset", () => {
  asking?.abort();
  messages = [];
  panel.querySelector(".talk").replaceChildren();
});
