// Messages on their way to a run. Each is kept until the server has answered for it.

import { get, newKey } from "./api.js";
import { keep, keepFiles, recall, recallFiles } from "./kept.js";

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
  const rest = listed(run).filter((it) => it.key !== key);
  keep(listKey(run), rest.length ? rest : null);
  keepFiles(key, []);
}
