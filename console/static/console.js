// Keeps a page current. Every page also works without it.
"use strict";

const PAUSE = 2000; // milliseconds
const PATIENCE = 15000;

// Returns the page, or nothing if the service does not answer.
async function load(url, signal) {
  try {
    const response = await fetch(url, { headers: { "X-Refresh": "1" }, signal });
    if (response.redirected) location.reload(); // the session has ended
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return null;
  }
}

function isInUse(region) {
  const selection = getSelection();
  return (
    region.querySelector("details[open], :popover-open, :active") ||
    (!selection.isCollapsed && region.contains(selection.anchorNode))
  );
}

// Changes only what differs, so that focus and scrolling stay where they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const alike = old.cloneNode().isEqualNode(fresh.cloneNode());
  if (!alike || old.childNodes.length !== fresh.childNodes.length) return old.replaceWith(fresh);
  const children = [...fresh.childNodes];
  [...old.childNodes].forEach((child, place) => morph(child, children[place]));
}

async function refresh() {
  const region = document.querySelector("[data-live]");
  if (!region) return;
  if (!document.hidden) {
    const fresh = (await load(location.href, AbortSignal.timeout(PATIENCE)))?.getElementById(region.id);
    document.getElementById("stale").hidden = Boolean(fresh);
    if (fresh && !isInUse(region)) morph(region, fresh);
  }
  setTimeout(refresh, PAUSE);
}

// A slow part of a page comes after the rest.
async function fill(region) {
  const page = await load(region.dataset.from);
  const fresh = page?.getElementById(region.id);
  const problem = page?.getElementById("problem")?.textContent ?? "The service is not answering.";
  if (fresh) region.replaceWith(fresh);
  else region.lastElementChild.textContent = problem;
}

setTimeout(refresh, PAUSE);
document.querySelectorAll("[data-from]").forEach(fill);

// A server that refuses a large upload may hang up before the browser reads why.
document.addEventListener("change", ({ target }) => {
  if (!target.dataset.mostBytes) return;
  const most = Number(target.dataset.mostBytes);
  const size = [...target.files].reduce((sum, file) => sum + file.size, 0);
  target.setCustomValidity(size > most ? `These may have ${most / 2 ** 20} MiB in all.` : "");
});

document.addEventListener("submit", ({ submitter }) => {
  if (!submitter?.dataset.busy) return;
  submitter.textContent = submitter.dataset.busy;
  submitter.disabled = true;
});
