// Follows a job's log. Only its end is kept and drawn, so that no size of log can freeze the tab.
const KEPT_CHARACTERS = 100_000;
const view = document.getElementById("log");
const decoder = new TextDecoder();
let text = view.textContent;
let offset = Number(view.dataset.offset);
let isDue = false;

function draw() {
  isDue = false;
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  const lines = text.replace(/\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g, "").split("\n");
  // Of a progress bar, only its last drawing.
  const shown = lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
  const drawn = view.firstChild;
  if (drawn && shown.startsWith(drawn.data)) drawn.appendData(shown.slice(drawn.length));
  else view.textContent = shown;
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

async function read() {
  const answer = await fetch(`${view.dataset.follow}?offset=${offset}`);
  if (!answer.ok) throw new Error(answer.statusText);
  const reader = answer.body.getReader();
  for (let piece; !(piece = await reader.read()).done; ) {
    offset += piece.value.length;
    text += decoder.decode(piece.value, { stream: true });
    if (text.length > 2 * KEPT_CHARACTERS) text = text.slice(-KEPT_CHARACTERS);
    if (!isDue) setTimeout(draw, 150);
    isDue = true;
  }
}

view.scrollTop = view.scrollHeight;
// Short reads: a browser has six connections to a host, and a stream would hold one for each tab.
for (let isLive = Boolean(view.dataset.follow); isLive; ) {
  const hasEnded = !document.getElementById("state").dataset.live;
  if (!document.hidden) isLive = await read().then(() => !hasEnded, () => true);
  await new Promise((resume) => setTimeout(resume, 1000));
}
