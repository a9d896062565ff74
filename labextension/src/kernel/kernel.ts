/** Requests with checked replies, each of the type that belongs to its request. */
import type * as v from "valibot";
import { check } from "../document/check";
import { REPLIES, type Request } from "../document/schema";
import type { Channel } from "./channel";

export interface Reply<Asked extends Request> {
  row: v.InferOutput<(typeof REPLIES)[Asked["type"]]>;
  buffers: DataView[];
}

export class Kernel {
  constructor(
    private readonly channel: Channel,
    private readonly step?: number,
  ) {}

  /** Whether Python is at the other end, and not a file. */
  get isLive(): boolean {
    return this.channel.source === "kernel";
  }

  /** The same line, for questions about one rerun. */
  about(rerun: number): Kernel {
    return new Kernel(this.channel, rerun);
  }

  async request<Asked extends Request>(request: Asked): Promise<Reply<Asked>> {
    const { json, buffers } = await this.channel.send(request, this.step);
    const schema: (typeof REPLIES)[Asked["type"]] = REPLIES[request.type as Asked["type"]];
    return { row: check(schema, json), buffers };
  }
}
