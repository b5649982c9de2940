// Keeps a page up to date, and its times in the reader's zone. The pages work without it.
"use strict";

const REFRESH_MS = 3000;
const MAX_ROWS = 25;
const CLOCK = new Intl.DateTimeFormat("en-GB", {
  day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
});

function localise(page) {
  for (const time of page.querySelectorAll("time")) time.textContent = CLOCK.format(new Date(time.dateTime));
  for (const field of page.querySelectorAll("[name=zone]")) field.value = CLOCK.resolvedOptions().timeZone;
  return page;
}

async function pageIn(response) {
  return localise(new DOMParser().parseFromString(await response.text(), "text/html"));
}

async function refresh() {
  const response = await fetch(document.body.dataset.source, { headers: { "X-Refresh": "1" }, redirect: "error" });
  if (!response.ok) throw new Error(response.statusText);
  const fresh = await pageIn(response);
  const list = document.getElementById("list");
  return list ? refreshList(list, fresh) : refreshRequest(fresh);
}

// Brings each [data-live] part up to date. A part that has not changed is left alone, with its selection.
function refreshRequest(fresh) {
  // A form for a newer request must never appear beside the arguments of the one that was loaded.
  const [shown, newest] = [document, fresh].map((page) => page.getElementById("answer")?.dataset.for);
  if (shown !== newest) throw new Error("the agent has asked again");
  if (document.querySelector("form[aria-busy]")) return; // the reply to it is about to say more
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    // A part with a version holds a form, whose token always differs.
    if (!next || (part.dataset.live ? part.dataset.live === next.dataset.live : part.isEqualNode(next))) continue;
    const focused = part.contains(document.activeElement) && document.activeElement;
    part.replaceWith(next);
    document.dispatchEvent(new Event("replaced"));
    const successor = focused && document.getElementById(focused.id);
    if (!successor) continue;
    successor.focus({ preventScroll: true });
    successor.setSelectionRange?.(focused.selectionStart, focused.selectionEnd);
  }
}

// Every row keeps its place, its height and its link. What would move one waits behind "Show changes".
function refreshList(list, fresh) {
  const [rows, freshRows] = [document, fresh].map((page) => [...page.querySelectorAll("li.row")]);
  if (!rows.length) return freshRows.length && list.replaceWith(fresh.getElementById("list"));

  const isQueue = list.dataset.order === "oldest";
  const gone = rows.filter((row) => !fresh.getElementById(row.id));
  const added = freshRows.filter((row) => !document.getElementById(row.id));
  const count = document.getElementById("count");
  count.textContent = fresh.getElementById("count")?.textContent ?? "None left";
  for (const row of rows) {
    const next = fresh.getElementById(row.id);
    if (next) updateRow(row, next);
    else if (isQueue) markGone(row);
  }

  // New rows may go at the end, if no button is there and they fit.
  const hasRoom = isQueue && !list.querySelector(".pages a") && rows.length + added.length <= MAX_ROWS;
  if (hasRoom) list.querySelector(".rows").append(...added);
  const hasNewPage = fresh.getElementById("next") && !document.getElementById("next");
  document.getElementById("changed").hidden = !(gone.length || hasNewPage || (added.length && !hasRoom));
}

function updateRow(row, next) {
  const [cells, nextCells] = [row, next].map((each) => [...each.children].slice(1));
  if (cells.every((cell, column) => cell.isEqualNode(nextCells[column]))) return;
  keepHeight(row);
  row.className = next.className;
  cells.forEach((cell, column) => cell.replaceWith(nextCells[column]));
}

function markGone(row) {
  keepHeight(row);
  row.classList.add("gone");
  row.children[2].textContent = "No longer waiting";
  row.children[3].textContent = "";
}

function keepHeight(row) {
  row.style.height = `${row.getBoundingClientRect().height}px`;
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, REFRESH_MS);
}

localise(document);
if (document.body.dataset.source) setTimeout(keepFresh, REFRESH_MS);
