// The page's data routes, and the key that opens them.

const KEY_ITEM = "dreamserve-api-key";
const PATIENCE_MS = 10_000;

export class Unauthorized extends Error {}

export const apiKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

async function request(path, method = "GET") {
  const key = apiKey.get();
  const response = await fetch(`/ui/data/${path}`, {
    method,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response;
}

export const fetchOverview = async (session) => (await request(`overview?selected=${session ?? ""}`)).json();

/** A session's "canvas" or "video" as a blob, or null if it has none. */
export async function fetchMedia(session, name) {
  const response = await request(`sessions/${session}/${name}`);
  return response.status === 204 ? null : response.blob();
}

export const askForVideo = (session) => request(`sessions/${session}/video`, "POST");
