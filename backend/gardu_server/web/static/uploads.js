// Files to a volume, and a job's code as a tar.gz.
import { call } from "./api.js";

const BLOCK = 512;
// The CLI reads .gitignore. Here, only what is never meant for a job is left out.
const LEFT_OUT = /(^|\/)(\.git|\.venv|\.gardu|__pycache__|\.env)(\/|$)/;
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

async function sendCode(panel, files, status) {
  const named = files.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name, file]);
  const kept = named.filter(([name]) => !LEFT_OUT.test(name));
  const tar = new Blob([...kept.flatMap((pair) => entry(...pair)), new Uint8Array(2 * BLOCK)]);
  const packed = await new Response(tar.stream().pipeThrough(new CompressionStream("gzip"))).blob();
  const field = panel.querySelector("[name=code]");
  field.value = (await (await call("POST", "/ui/v1/code", packed)).json()).id;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  status.textContent = `${status.dataset.done} ${kept.length}`;
}

async function sendToVolume(panel, files, status) {
  for (const [at, file] of files.entries()) {
    status.textContent = `${status.dataset.working} ${at + 1}/${files.length}`;
    const path = [panel.dataset.folder, file.webkitRelativePath || file.name].filter(Boolean).join("/");
    await call("PUT", `${panel.dataset.volumeUpload}?path=${encodeURIComponent(path)}`, file);
  }
  location.assign(document.querySelector("main").dataset.url);
}

for (const [selector, send] of [["[data-code-upload]", sendCode], ["[data-volume-upload]", sendToVolume]]) {
  document.querySelector(selector)?.addEventListener("change", async ({ currentTarget: panel, target }) => {
    const status = panel.querySelector("[role=status]");
    const buttons = panel.closest("form")?.querySelectorAll("button") ?? [];
    Object.assign(status, { className: "hint", textContent: status.dataset.working });
    buttons.forEach((button) => (button.disabled = true)); // Or the job would go without its code.
    try {
      await send(panel, [...target.files], status);
    } catch (error) {
      Object.assign(status, { className: "error", textContent: error.message });
    }
    buttons.forEach((button) => (button.disabled = false));
    target.value = "";
  });
}
