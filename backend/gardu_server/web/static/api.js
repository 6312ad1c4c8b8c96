// Calls the API with the page's session. An error's message is for people to read.
export async function call(method, url, body, signal) {
  const token = document.querySelector("[name=csrf-token]").content;
  const answer = await fetch(url, { method, body, signal, headers: { "X-CSRF-Token": token } }).catch(() => null);
  if (answer?.ok) return answer;
  const isOurs = answer?.headers.get("Content-Type")?.startsWith("text/plain"); // Not a proxy's page.
  const error = new Error(isOurs ? await answer.text() : document.body.dataset.offline);
  throw Object.assign(error, { code: answer?.headers.get("X-Problem-Code") });
}
