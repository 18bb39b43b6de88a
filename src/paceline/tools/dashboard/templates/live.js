
// The dashboard: fetches the page's sections again and again, and sends its forms.
const main = document.querySelector("main");
const [offline, answer] = ["offline", "answer"].map((id) => document.getElementById(id));
const htmlOf = new Map([...main.children].map((section) => [section.id, section.outerHTML]));
const POLL_MS = 1500;
let latestRequest = 0, timer, answerTimer, isPressing = false;

async function ask(url, options = {}) {
  const response = await fetch(url + location.search, { ...options, signal: AbortSignal.timeout(30000) });
  return { ok: response.ok, text: await response.text() };
}

// What the user has opened, scrolled or focused stays so.
function replace(old, fresh) {
  const focused = old.contains(document.activeElement) && document.activeElement.id;
  const kept = [...old.querySelectorAll("details, .scroll, .log")].map((x) => [x.open, x.scrollLeft, x.scrollTop]);
  old.replaceWith(fresh);
  fresh.querySelectorAll("details, .scroll, .log").forEach((x, index) => {
    const [open, left, top] = kept[index] ?? [];
    if (open !== undefined) x.open = open;
    else x.scrollTo(left, top);
  });
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function isBeingCopied(section) {
  const selection = getSelection();
  return !selection.isCollapsed && section.contains(selection.anchorNode);
}

function show(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const sections = [...template.content.children];
  for (const old of [...main.children]) {
    if (!sections.some((section) => section.id === old.id)) old.remove();
  }
  sections.forEach((fresh, index) => {
    const old = document.getElementById(fresh.id), html = fresh.outerHTML;
    if (old && (htmlOf.get(fresh.id) === html || isBeingCopied(old))) return;
    htmlOf.set(fresh.id, html);
    if (old) replace(old, fresh);
    else main.insertBefore(fresh, main.children[index] ?? null);
  });
  dimUnpicked();
}

async function update() {
  clearTimeout(timer);
  const request = ++latestRequest, began = performance.now();
  if (!document.hidden) {
    const lost = { ok: false, text: "The dashboard does not answer. The runs do not depend on it." };
    const { ok, text } = await ask("sections").catch(() => lost);
    if (request !== latestRequest) return;
    offline.hidden = ok;
    if (!ok) offline.textContent = text;
    else if (!isPressing) show(text); // A click is lost if its element is replaced meanwhile.
  }
  const rest = Math.max(POLL_MS, 4 * (performance.now() - began)); // Leaves the CPU to the runs.
  timer = setTimeout(update, document.getElementById("reading") ? POLL_MS / 5 : rest);
}

main.addEventListener("change", ({ target }) => {
  if (target.type !== "checkbox") return;
  const query = new URLSearchParams(location.search);
  query.delete("run");
  for (const box of main.querySelectorAll("#all-runs input:checked")) query.append("run", box.value);
  history.replaceState(null, "", `?${query}`);
  picked.clear();
  update();
});

main.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target, button = form.querySelector("button");
  button.disabled = answer.hidden = true;
  const lost = { ok: false, text: "The dashboard does not answer, so this may not have been done." };
  const body = new URLSearchParams(new FormData(form));
  const { ok, text } = await ask(form.dataset.url, { method: "POST", body }).catch(() => lost);
  button.disabled = false;
  Object.assign(answer, { textContent: text, hidden: false, className: ok ? "" : "failure" });
  clearTimeout(answerTimer);
  answerTimer = setTimeout(() => (answer.hidden = true), 15000);
  update();
});

addEventListener("pointerdown", () => (isPressing = true));
for (const end of ["pointerup", "pointercancel", "pointerleave", "contextmenu", "change"]) {
  document.addEventListener(end, () => (isPressing = false));
}
timer = setTimeout(update, POLL_MS / 5);
