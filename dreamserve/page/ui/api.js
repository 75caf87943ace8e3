// The page's data routes, and the key that opens them.

const KEY_ITEM = "dreamserve-api-key";
const PATIENCE_MS = 10_000;
const MEDIA_PATIENCE_MS = 60_000;

export class Unauthorized extends Error {}

export const apiKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

// The link in the server's log holds the token. It leaves the address bar, where it would be passed on by accident.
const address = new URL(location);
if (address.searchParams.has("token")) {
  apiKey.set(address.searchParams.get("token"));
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

async function request(path, query = {}, method = "GET", signal = AbortSignal.timeout(PATIENCE_MS)) {
  const key = apiKey.get();
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const response = await fetch(`/ui/data/${path}?${given}`, {
    method,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    cache: "no-store",
    signal,
  });
  if (response.status === 401) throw new Unauthorized("the key is wrong");
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `HTTP ${response.status}`);
}

/** The server leaves out the lists if they are still those of the version `listed`. */
export const fetchOverview = async (selected, step, listed) =>
  (await request("overview", { selected, step, listed })).json();

/** A step's "canvas" or "video" as a blob's URL, since a plain `src` cannot send the key. Null if it cannot be had. */
export async function fetchMedia(session, step, name, signal = new AbortController().signal) {
  const either = AbortSignal.any([signal, AbortSignal.timeout(MEDIA_PATIENCE_MS)]);
  try {
    const response = await request(`sessions/${session}/${name}`, { step }, "GET", either);
    return response.status === 204 ? null : URL.createObjectURL(await response.blob());
  } catch {
    return null;
  }
}

export const askForVideo = (session) => request(`sessions/${session}/video`, {}, "POST");

export const cancelVideo = (session) => request(`sessions/${session}/video`, {}, "DELETE");
