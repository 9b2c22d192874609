// What has been typed, picked or sent and has not reached a run yet. It outlives a reload, and the
// closing of its tab.

import { get, newKey } from "./api.js";

const memory = new Map(); // for what the browser's storage refuses

export function recall(key) {
  return memory.has(key) ? memory.get(key) : JSON.parse(localStorage.getItem(`kept/${key}`));
}

/** A `value` of null forgets the key. */
export function keep(key, value) {
  memory.delete(key);
  localStorage.removeItem(`kept/${key}`);
  try {
    if (value !== null) localStorage.setItem(`kept/${key}`, JSON.stringify(value));
  } catch {
    memory.set(key, value);
  }
}

// Several tabs may each have a draft of one thing. All are kept, and each tab knows its own.
const ownDrafts = new Map(JSON.parse(sessionStorage.getItem("drafts")));
const draftsOf = (key) => [recall(key) ?? []].flat();

/** Gives this tab's draft, or else takes over the latest of another's. */
export function recallDraft(key) {
  if (!ownDrafts.has(key) && draftsOf(key).length) ownDrafts.set(key, draftsOf(key).at(-1));
  return ownDrafts.get(key) ?? null;
}

/** Replaces this tab's draft. A `value` of null forgets it. */
export function keepDraft(key, value) {
  const old = JSON.stringify(ownDrafts.get(key));
  const drafts = draftsOf(key).filter((draft) => JSON.stringify(draft) !== old);
  if (value === null) ownDrafts.delete(key);
  else drafts.push(value), ownDrafts.set(key, value);
  keep(key, drafts.length ? drafts : null);
}

addEventListener("pagehide", () => {
  sessionStorage.removeItem("drafts");
  try {
    sessionStorage.setItem("drafts", JSON.stringify([...ownDrafts]));
  } catch {} // After a reload, the tab takes the latest draft instead.
});

/** Gives a box or a menu the value that it was left with, and keeps each change. */
export function kept(key, control) {
  const value = recall(key);
  if (value !== null) control.choose ? control.choose(value) : (control.value = value);
  for (const change of ["input", "picked"])
    control.addEventListener(change, () => keep(key, control.chosen ?? control.value));
  return control;
}

export function forgetAll(prefix) {
  const stored = Object.keys(localStorage).map((key) => key.replace("kept/", ""));
  for (const key of [...stored, ...memory.keys()]) if (key.startsWith(prefix)) keep(key, null);
}

// Files are too large for localStorage, so they go to IndexedDB.
const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
let database;

async function files() {
  if (!database) {
    const opening = indexedDB.open("workshop");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    database = settled(opening);
  }
  return (await database).transaction("files", "readwrite").objectStore("files");
}

export async function recallFiles(key) {
  const stored = files().then((store) => settled(store.get(key)));
  return memory.get(key) ?? (await stored.catch(() => null)) ?? [];
}

export async function keepFiles(key, list) {
  memory.set(key, list);
  try {
    const store = await files();
    await settled(list.length ? store.put(list, key) : store.delete(key));
  } catch {
    if (list.length) return; // They stay in memory.
  }
  if (memory.get(key) === list) memory.delete(key);
}

addEventListener("beforeunload", (event) => memory.size && event.preventDefault());

// The draft of a run's next message is {text, files}, where `files` is the key of a stored list.
const unsentKey = (run) => `unsent/${run}`;
const isListed = (key, files) => draftsOf(key).some((draft) => draft.files === files);
const shownFiles = new Map(); // by the draft's key

function ownMessage(run) {
  const draft = ownDrafts.get(unsentKey(run)) ?? "";
  return typeof draft === "string" ? { text: draft } : draft; // An earlier release kept only text.
}

function keepMessage(run, change) {
  const draft = { ...ownMessage(run), ...change };
  keepDraft(unsentKey(run), draft.text || draft.files ? draft : null);
}

const filesKey = (run) => ownMessage(run).files ?? `files/${run}`;

export async function recallMessage(run) {
  recallDraft(unsentKey(run));
  const files = await recallFiles(filesKey(run));
  shownFiles.set(unsentKey(run), files);
  return { text: ownMessage(run).text, files };
}

export const unsentText = (run) => ownMessage(run).text;
export const keepText = (run, text) => keepMessage(run, { text });

export async function keepAttached(run, list) {
  const [old, files] = [filesKey(run), list.length ? newKey() : undefined];
  keepMessage(run, { files });
  shownFiles.set(unsentKey(run), list);
  if (files) await keepFiles(files, list);
  if (!isListed(unsentKey(run), old)) await keepFiles(old, []);
}

// Another tab has changed a draft that both showed, and drops its files. This tab keeps a copy.
addEventListener("storage", (event) => {
  const key = event.key?.replace("kept/", "");
  const draft = shownFiles.has(key) && ownDrafts.get(key);
  if (!draft?.files || !event.oldValue?.includes(draft.files) || isListed(key, draft.files)) return;
  ownDrafts.set(key, { ...draft, files: newKey() });
  keepFiles(ownDrafts.get(key).files, shownFiles.get(key));
});

// Each message on its way to a run is kept until the server has answered for it.
const underWay = new Set(); // the keys that this page still waits to hear of

const listKey = (run) => `outbox/${run}`;
const listed = (run) => recall(listKey(run)) ?? [];
const gist = ({ text, files }) => [text, ...files.map((file) => file.name)].join();

/** Calls `send(key)`. A send whose reply was lost may have landed, so its repeat has its key. */
export async function sendOnce(run, message, send) {
  const doubtful = recall(`doubtful/${run}`);
  const key = doubtful?.gist === gist(message) ? doubtful.key : newKey();
  keep(`doubtful/${run}`, null);
  keep(listKey(run), [...listed(run), { key, text: message.text }]);
  underWay.add(key);
  let isLeaving = false;
  const leave = () => (isLeaving = true);
  addEventListener("pagehide", leave);
  try {
    if (message.files.length) await keepFiles(key, message.files);
    await send(key);
  } catch (error) {
    if (isLeaving) return; // The next page finds out what became of it.
    keep(`doubtful/${run}`, { key, gist: gist(message) });
    throw error;
  } finally {
    removeEventListener("pagehide", leave);
    underWay.delete(key);
    if (!isLeaving) drop(run, key);
  }
}

/** The messages that an earlier page was sending when it closed, and that the run never got. */
export async function* stranded(run, signal) {
  for (const { key, text } of listed(run).filter(({ key }) => !underWay.has(key))) {
    const { was_taken } = await get(`posts/${key}`, signal);
    const message = { text, files: await recallFiles(key) };
    if (signal.aborted) return;
    if (!was_taken) {
      keep(`doubtful/${run}`, { key, gist: gist(message) });
      yield message;
    }
    drop(run, key);
  }
}

function drop(run, key) {
  const rest = listed(run).filter((sent) => sent.key !== key);
  keep(listKey(run), rest.length ? rest : null);
  keepFiles(key, []);
}
