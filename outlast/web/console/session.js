// Who is signed in. The token stays in this tab, unless the person asks to stay signed in on the device.

// Two consoles may be mounted on one origin.
const keyOf = (name) => `outlast:${location.pathname}:${name}`;

function stored(area, name, value) {
  try {
    if (value === undefined) return window[area].getItem(keyOf(name));
    if (value) window[area].setItem(keyOf(name), value);
    else window[area].removeItem(keyOf(name));
  } catch {
    return null; // The browser's settings forbid storage. The session then lasts as long as the page.
  }
}

export const session = {
  token: stored("sessionStorage", "token") ?? stored("localStorage", "token") ?? "",
  name: stored("localStorage", "name") ?? "",
  readOnly: true,
  temporalWorkflows: null,

  keepToken(token, { onDevice = false } = {}) {
    this.token = token;
    stored("sessionStorage", "token", token);
    stored("localStorage", "token", onDevice ? token : "");
  },

  keepName(name) {
    this.name = name.trim();
    stored("localStorage", "name", this.name);
  },

  describe({ read_only, temporal_ui, namespace }) {
    this.readOnly = read_only;
    const workflows = `${temporal_ui?.replace(/\/+$/, "")}/namespaces/${encodeURIComponent(namespace)}/workflows`;
    this.temporalWorkflows = /^https?:\/\//i.test(workflows) ? workflows : null;
  },
};
