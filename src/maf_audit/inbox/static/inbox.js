// The pages work without this script, except that they do not refresh and cannot ask for a passkey.
"use strict";

const REFRESH_MS = 3000;

// Brings each [data-live] part up to date. A part that has not changed is left alone, with its selection.
async function refresh() {
  const response = await fetch(document.body.dataset.source, { headers: { "X-Refresh": "1" } });
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  // A form for a newer request must never appear beside the arguments of the one that was loaded.
  const [shown, newest] = [document, fresh].map((page) => page.getElementById("answer")?.dataset.for);
  if (shown !== newest) throw new Error("the agent has asked again");
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    // A part with a version holds a form, whose token always differs and whose text must survive.
    if (!next || (part.dataset.live ? part.dataset.live === next.dataset.live : part.isEqualNode(next))) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.id;
    part.replaceWith(next);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, REFRESH_MS);
}

async function askPasskey(options) {
  const { get, create } = JSON.parse(options);
  const credential = get
    ? await navigator.credentials.get({ publicKey: PublicKeyCredential.parseRequestOptionsFromJSON(get) })
    : await navigator.credentials.create({ publicKey: PublicKeyCredential.parseCreationOptionsFromJSON(create) });
  return JSON.stringify(credential);
}

// The form is sent only once the passkey has signed what the pressed button stands for.
document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (button?.value === "reject" && !form.elements.reason.value.trim()) {
    event.preventDefault();
    return complain(form, "Give a reason for the rejection.", form.elements.reason);
  }
  if (!button?.dataset.passkey || form.elements.passkey.value) return;
  event.preventDefault();
  try {
    form.elements.passkey.value = await askPasskey(button.dataset.passkey);
  } catch (error) {
    const cause = error.name === "InvalidStateError" ? "This passkey is already enrolled." : "The passkey gave no answer.";
    return complain(form, `${cause} Nothing was recorded.`, button);
  }
  form.requestSubmit(button);
  form.elements.passkey.value = "";
});

function complain(form, text, field) {
  Object.assign(form.querySelector("[role=alert]"), { textContent: text, hidden: false });
  field.focus();
}

if (document.body.dataset.source) setTimeout(keepFresh, REFRESH_MS);
