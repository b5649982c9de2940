// Sends an answer without leaving the page, keeps what was typed, and asks for a passkey.
"use strict";

// A draft stays in this tab's storage, so it outlasts a new sign-in and a reload.
function restoreDraft() {
  const card = document.querySelector("[data-draft]");
  const draft = card && sessionStorage.getItem(card.dataset.draft);
  if (!draft) return;
  const field = document.getElementById("reason"), unsent = document.getElementById("unsent");
  if (field) field.value ||= draft;
  else if (unsent?.hidden && !document.getElementById("problem")) { // the request has closed in the meantime
    unsent.append(Object.assign(document.createElement("blockquote"), { textContent: draft, dir: "auto" }));
    unsent.hidden = false;
  }
}

document.addEventListener("input", ({ target: field }) => {
  if (field.id === "reason") sessionStorage.setItem(field.closest("[data-draft]").dataset.draft, field.value);
});
document.addEventListener("replaced", restoreDraft);

document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  const isAnswer = form.id === "verdict";
  if (!isAnswer && !button?.dataset.passkey) return;
  event.preventDefault();
  if (form.ariaBusy) return; // a second click
  if (button.value === "reject" && !form.elements.reason.value.trim()) {
    return complain(form, form.elements.reason, "Give a reason for the rejection.");
  }
  form.ariaBusy = "true";
  const isLeaving = (await sign(form, button)) && (isAnswer ? await sendAnswer(form, button) : send(form));
  if (!isLeaving) form.ariaBusy = null;
});

// The passkey signs what the pressed button stands for. Returns whether the form may be sent.
async function sign(form, button) {
  if (!button.dataset.passkey) return true;
  const { get, create } = JSON.parse(button.dataset.passkey);
  try {
    const credential = get
      ? await navigator.credentials.get({ publicKey: PublicKeyCredential.parseRequestOptionsFromJSON(get) })
      : await navigator.credentials.create({ publicKey: PublicKeyCredential.parseCreationOptionsFromJSON(create) });
    form.elements.passkey.value = JSON.stringify(credential);
    return true;
  } catch (error) {
    const [advice, link] = passkeyAdvice(error, button, get && form.dataset.addPasskey);
    return complain(form, button, `Nothing was recorded. ${advice}`, link);
  }
}

// For privacy, a browser gives the same error for a cancelled prompt as for a device with no key.
function passkeyAdvice(error, button, addPasskey) {
  if (error.name === "InvalidStateError") return ["This device has a passkey of yours already. Use it, or add one on another device."];
  if (error.name === "SecurityError") return ["Passkeys do not work at this address. Open the inbox by its name, over HTTPS."];
  if (error.name !== "NotAllowedError") return ["This browser cannot use passkeys here. Update it, or use another."];
  const again = `If you cancelled the prompt, or it timed out, press ${button.textContent} again.`;
  if (!addPasskey) return [`${again} Otherwise this device may need a screen lock or a security key.`];
  return [`${again} If your passkey is on another device, answer there, or`, ["add one to this device", addPasskey]];
}

function send(form) {
  form.submit();
  return true;
}

// Returns whether another page is loading. A reload never sends the answer again, since no page came of a post.
async function sendAnswer(form, button) {
  const request = ["Open the request", form.action];
  let response, reply;
  try {
    const body = new URLSearchParams(new FormData(form, button));
    response = await fetch(form.action, { method: "POST", body, redirect: "manual" });
    reply = await pageIn(response);
  } catch {
    return complain(form, button, "No reply came, so your answer may not be on record. Your text is kept.", request);
  }
  if (response.type === "opaqueredirect") {
    history.scrollRestoration = "manual"; // the confirmation is at the top
    location.reload();
    return true;
  }
  if (!reply.getElementById("problem")) {
    const cause = reply.getElementById("message")?.textContent ?? `The server replied with error ${response.status}.`;
    return complain(form, button, `${cause} Your text is kept.`, request);
  }
  document.body.replaceWith(reply.body);
  document.getElementById("problem").focus();
  return false;
}

function complain(form, field, text, link) {
  const alert = Object.assign(form.querySelector("[role=alert]"), { textContent: text, hidden: false });
  if (link) alert.append(" ", Object.assign(document.createElement("a"), { textContent: link[0], href: link[1] }), ".");
  field.focus();
  alert.scrollIntoView({ block: "nearest" });
  return false;
}

restoreDraft();
