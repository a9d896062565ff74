import { KernelConnection, ServerConnection } from "@jupyterlab/services";

/** A connection to a running kernel of the tests' Jupyter server. */
export function connect({ url, token, kernel }, handleComms) {
  const serverSettings = ServerConnection.makeSettings({
    baseUrl: url,
    wsUrl: url.replace("http", "ws"),
    token,
    appendToken: true,
    WebSocket,
  });
  return new KernelConnection({ model: { id: kernel, name: "" }, serverSettings, handleComms });
}
