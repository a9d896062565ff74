/** Runs Graphviz off the main thread. */
import { instance } from "@viz-js/viz";

const graphviz = instance();

onmessage = async ({ data }: MessageEvent<string>) => {
  try {
    postMessage({ json: JSON.parse((await graphviz).renderString(data, { format: "json0" })) });
  } catch (error) {
    postMessage({ error: String(error) });
  }
};
