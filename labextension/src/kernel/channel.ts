import type { Request } from "../document/schema";

export interface RawReply {
  json: unknown;
  buffers: DataView[];
}

/** A line to whatever holds a trace's tensors. Its replies are not checked yet. */
export interface Channel {
  /** A file answers only the requests for a tensor's elements. A kernel answers all. */
  source: "kernel" | "file";
  /** `step` is the step of a watch, or the rerun of a trace, that the request is about. */
  send(request: Request, step?: number): Promise<RawReply>;
}
