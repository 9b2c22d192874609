// The files that are to go with the next message: picked, pasted or dropped.

import { button, fill, h } from "./dom.js";

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`Can't read ${file.name}; attach it again.`));
    reader.readAsDataURL(file);
  });

export const uploadsOf = (files) =>
  Promise.all(files.map(async (file) => ({ name: file.name, data: await base64(file) })));

export class Attachments {
  #picker = h("input", { type: "file", multiple: true, hidden: true });
  list = h("ul.attached", { "aria-label": "Attached" });
  button = button("button.plain", "Attach", () => this.#picker.click());
  files = [];

  /** `box` is the message's, which takes pastes and drops. */
  constructor(box) {
    this.box = box;
    this.#picker.onchange = () => {
      this.add(this.#picker.files);
      this.#picker.value = "";
    };
    box.onpaste = box.ondrop = (event) => {
      const { files, types } = event.clipboardData ?? event.dataTransfer;
      // Office programs put a picture of the selection on the clipboard, beside its text.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.add(files);
    };
  }

  add(files) {
    this.#show([...this.files, ...files]);
  }

  take() {
    const { files } = this;
    this.#show([]);
    return files;
  }

  #show(files) {
    this.files = files;
    const item = (file) => {
      const others = files.filter((it) => it !== file);
      const remove = button("button.plain", "×", () => this.#show(others));
      remove.setAttribute("aria-label", `Remove ${file.name}`);
      return h("li", h("span", file.name), remove);
    };
    fill(this.list, files.map(item));
    this.box.focus();
  }
}
