// Files to a volume, and a job's code as a tar.gz.
import { call } from "./api.js";

const BLOCK = 512;
const MOST_NAMED = 12;
const encode = (text) => new TextEncoder().encode(text);
const padding = (size) => new Uint8Array(-size & (BLOCK - 1));

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const octal = (number, digits) => number.toString(8).padStart(digits, "0");
  const fields = { 0: "file", 100: "0000755", 124: octal(size, 11), 148: " ".repeat(8), 156: type, 257: "ustar\x0000" };
  for (const [at, text] of Object.entries(fields)) block.set(encode(text), Number(at));
  block.set(encode(`${octal(block.reduce((sum, byte) => sum + byte), 6)}\0`), 148);
  return block;
}

// A pax header carries a name of any length and alphabet. Its record counts its own digits.
function entry(name, file) {
  const length = encode(` path=${name}\n`).length;
  const record = encode(`${length + String(length + String(length).length).length} path=${name}\n`);
  return [header("x", record.length), record, padding(record.length), header("0", file.size), file, padding(file.size)];
}

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1] ?? "") });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

// The server has the rules. It gets the names, and asks for files such as .gitignore.
async function choose(byPath) {
  const listing = { paths: [...byPath.keys()], contents: Object.create(null) };
  for (;;) {
    const choice = await (await call("POST", "/ui/v1/code/choices", JSON.stringify(listing))).json();
    if (!choice.needs.length) return choice;
    for (const path of choice.needs) listing.contents[path] = await base64(byPath.get(path));
  }
}

function named(label, names) {
  const more = names.length > MOST_NAMED ? ` (+${names.length - MOST_NAMED})` : "";
  return names.length ? `${label} ${names.slice(0, MOST_NAMED).join(", ")}${more}` : "";
}

// The server refuses a name that is taken. Gives null if the user keeps what is there.
async function sendOrAsk(method, url, body, mayOverwrite) {
  try {
    return await call(method, `${url}&overwrite=false`, body);
  } catch (error) {
    if (error.code !== "file_exists") throw error;
    return mayOverwrite(error.message) ? call(method, `${url}&overwrite=true`, body) : null;
  }
}

async function packed(input) {
  const files = [...input.files];
  if (input.matches("[data-archive]")) return { archive: files[0], summary: files[0].name, leftOut: [] };
  const byPath = new Map(files.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name, file]));
  // Files that were picked one by one are all meant.
  const choice = input.webkitdirectory ? await choose(byPath) : { chosen: [...byPath.keys()], left_out: [] };
  const tar = new Blob([...choice.chosen.flatMap((path) => entry(path, byPath.get(path))), new Uint8Array(2 * BLOCK)]);
  const archive = await new Response(tar.stream().pipeThrough(new CompressionStream("gzip"))).blob();
  return { archive, summary: choice.chosen.length, leftOut: choice.left_out };
}

function setCode(panel, id) {
  const field = panel.querySelector("[name=code]");
  field.value = id;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  panel.querySelector("[data-clear]").hidden = !id;
}

async function sendCode(panel, input, status) {
  const words = status.dataset;
  const earlier = panel.querySelector("[name=code]").value;
  const { archive, summary, leftOut } = await packed(input);
  const ask = (problem) => confirm(`${problem} ${words.question}`);
  const answer = await (earlier
    ? sendOrAsk("POST", `/ui/v1/code?add_to=${encodeURIComponent(earlier)}`, archive, ask)
    : call("POST", "/ui/v1/code", archive));
  if (!answer) return words.unchanged;
  setCode(panel, (await answer.json()).id);
  return [`${earlier ? words.added : words.done} ${summary}`, named(words.leftOut, leftOut)].filter(Boolean).join(". ");
}

async function sendToVolume(panel, input, status) {
  const files = [...input.files];
  const words = status.dataset;
  const kept = [];
  let overwrites; // Asked once for all of these files.
  const ask = (problem) => (overwrites ??= confirm(`${problem} ${files.length > 1 ? words.questionAll : words.question}`));
  for (const [at, file] of files.entries()) {
    status.textContent = `${words.working} ${at + 1}/${files.length}`;
    const path = [panel.dataset.folder, file.webkitRelativePath || file.name].filter(Boolean).join("/");
    const url = `${panel.dataset.volumeUpload}?path=${encodeURIComponent(path)}`;
    const answer = await (overwrites ? call("PUT", url, file) : sendOrAsk("PUT", url, file, ask));
    if (!answer) kept.push(path);
  }
  if (kept.length < files.length) location.assign(document.querySelector("main").dataset.url);
  return named(words.kept, kept);
}

document.querySelector("[data-code-upload] [data-clear]")?.addEventListener("click", ({ target }) => {
  const panel = target.closest("[data-code-upload]");
  const status = panel.querySelector("[role=status]");
  setCode(panel, "");
  Object.assign(status, { className: "hint", textContent: status.dataset.empty });
});

for (const [selector, send] of [["[data-code-upload]", sendCode], ["[data-volume-upload]", sendToVolume]]) {
  document.querySelector(selector)?.addEventListener("change", async ({ currentTarget: panel, target }) => {
    if (!target.files?.length) return;
    const status = panel.querySelector("[role=status]");
    const buttons = [...panel.querySelectorAll("[type=file]"), ...(panel.closest("form")?.querySelectorAll("button") ?? [])];
    Object.assign(status, { className: "hint", textContent: status.dataset.working });
    buttons.forEach((button) => (button.disabled = true)); // Or a job, or the next upload, would go without these files.
    try {
      status.textContent = await send(panel, target, status);
    } catch (error) {
      Object.assign(status, { className: "error", textContent: error.message });
    }
    buttons.forEach((button) => (button.disabled = false));
    target.value = "";
  });
}
