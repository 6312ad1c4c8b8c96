// What every page has: local times, parts that stay current, confirmations and previews.
const language = document.documentElement.lang === "id" ? "id-ID" : "en-GB";
const main = document.querySelector("main");
const clock = { day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit" };
const times = {
  minutes: new Intl.DateTimeFormat(language, clock),
  seconds: new Intl.DateTimeFormat(language, { ...clock, second: "2-digit" }),
};
const zone = times.minutes.resolvedOptions().timeZone;

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = times[time.dataset.style].format(new Date(time.dateTime));
    time.title = zone;
  }
  for (const field of root.querySelectorAll("[name=_zone]")) field.value = zone;
  for (const table of root.querySelectorAll("table")) {
    const labels = [...table.tHead.rows[0].cells].map((cell) => (cell.children.length ? "" : cell.textContent));
    for (const cell of table.querySelectorAll("td")) {
      if (labels[cell.cellIndex]) cell.dataset.label = labels[cell.cellIndex];
    }
  }
  return root;
}

async function fetchPage(url, options) {
  const answer = await fetch(url, options);
  if (answer.redirected) location.assign(answer.url); // The session has ended.
  return new DOMParser().parseFromString(await answer.text(), "text/html");
}

// Changes only what differs, so that the focus, a selection and what is unfolded stay.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.childNodes.length !== fresh.childNodes.length) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const children = [...fresh.childNodes];
    [...old.childNodes].forEach((child, at) => patch(child, children[at]));
  }
}

function replacePart(part, page) {
  const fresh = page.getElementById(part.id);
  if (fresh) patch(part, localise(fresh));
}

let isLeaving = false;
let isPressing = false;

async function refreshLiveParts() {
  for (let first; (first = document.querySelector("[data-live]")); ) {
    await new Promise((resume) => setTimeout(resume, 1000 * first.dataset.live));
    if (document.hidden || isLeaving) continue;
    const page = await fetchPage(main.dataset.url, { headers: { "X-Live": "1" } }).catch(() => null);
    if (page && !isPressing) document.querySelectorAll("[data-live]").forEach((part) => replacePart(part, page));
  }
}

function preview(form) {
  let timer;
  let latest = 0;
  async function show() {
    const fields = new URLSearchParams(new FormData(form));
    const turn = ++latest;
    fields.set("_preview", "1");
    const asked = form.method === "post" ? [main.dataset.url, { method: "POST", body: fields }] : [`?${fields}`];
    const page = await fetchPage(...asked).catch(() => null);
    if (page && turn === latest) replacePart(document.getElementById("preview"), page);
  }
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(show, 300);
  });
}

// A second click would cancel the page that shows a new key, and no other page shows it.
const DOUBLE_CLICK_MS = 2000;
let sentAt = -Infinity;

document.addEventListener("submit", (event) => {
  if (isLeaving && event.timeStamp - sentAt < DOUBLE_CLICK_MS) return event.preventDefault();
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  isLeaving = !event.defaultPrevented;
  sentAt = performance.now();
});
addEventListener("pageshow", () => (isLeaving = false));
// Nothing moves under a finger.
for (const type of ["pointerdown", "pointerup", "pointercancel"]) {
  addEventListener(type, () => (isPressing = type === "pointerdown"));
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.previousElementSibling;
  getSelection().selectAllChildren(text); // All that can be done without HTTPS.
  try {
    await navigator.clipboard.writeText(text.textContent);
    target.textContent = target.dataset.done;
  } catch {}
});

localise(document);
document.querySelectorAll("form.previewed").forEach(preview);
document.querySelector("[aria-invalid]")?.focus();
refreshLiveParts();
