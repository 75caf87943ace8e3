import { fetchMedia } from "/ui/api.js";

/** An <img> or a <video>, fed with blobs because a plain `src` cannot send the key. */
export class Media {
  #element;
  #name;
  #session;
  #version; // of what is shown
  #loading = false;

  constructor(element, name) {
    this.#element = element;
    this.#name = name;
  }

  /** Call on every refresh: a fetch that failed, or was skipped for one in flight, is made up by the next. */
  async show(session, version) {
    if (session !== this.#session || !version) this.#display(null);
    this.#session = session;
    if (!version || version === this.#version || this.#loading) return;

    this.#loading = true;
    const blob = await fetchMedia(session, this.#name).catch(() => null);
    this.#loading = false;
    if (blob && session === this.#session) this.#display(blob, version);
  }

  #display(blob, version) {
    const element = this.#element;
    if (element.src) URL.revokeObjectURL(element.src);
    if (blob) element.src = URL.createObjectURL(blob);
    else element.removeAttribute("src");
    element.load?.(); // without it, a video plays on after its source is gone
    element.hidden = !blob;
    this.#version = version;
  }
}
