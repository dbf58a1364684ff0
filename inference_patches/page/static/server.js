// Requests to the server. Addresses are relative, so that the page also works under a proxy's path.

import { preferences } from "./store.js";

const SILENT_MS = 120_000; // a stream has a keep-alive every few seconds
const STATUS_MS = 15_000;

export class Failure extends Error {
  constructor(cause, cure, kind = "refused") {
    super(cause);
    Object.assign(this, { cause, cure, kind });
  }
}

const away = (cause) =>
  new Failure(cause, 'Retry. If it has stopped, start it and wait for "Ready."', "away");

function refusal(status, error) {
  if (status === 401) return new Failure("The server needs its key.", "Retry to enter it.", "key");
  if (error?.code === "context_length_exceeded") {
    const cure = "Start a new chat, or edit an earlier message to go on from there.";
    return new Failure("This chat no longer fits in the model's context.", cure);
  }
  if (!error?.message && status > 500) return away(`A proxy finds no server (${status}).`);
  const cure = status < 500 ? "Change that, and retry." : "Retry, or look at the server's log.";
  return new Failure(error?.message ?? `The server answered ${status}.`, cure);
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = preferences.get("key");
  // A header holds bytes, one to a character.
  if (key)
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, { ...request, cache: "no-store" }).catch(() => {
    throw away("The server does not answer.");
  });
  if (response.ok) return response;
  throw refusal(response.status, (await response.json().catch(() => null))?.error);
}

const ask = async (path, body, ms) => (await send(path, body, AbortSignal.timeout(ms))).json();

export const status = () => ask("status", undefined, STATUS_MS);

export const render = (text, whole) => ask("page/render", { text, whole }, SILENT_MS);

/** Yields the chunks of an answer. Aborting `controller` hangs up, which cancels it. */
export async function* chat(body, controller) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const request = { ...body, stream: true, stream_options };
  const response = await send("v1/chat/completions", request, controller.signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const timer = setTimeout(() => controller.abort("silence"), SILENT_MS);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(timer);
    if (value === undefined) throw away("The server went away during the answer.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(Number(chunk.error.code) || 500, chunk.error);
      yield chunk;
    }
  }
}
