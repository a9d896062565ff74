/** A trace file on the Jupyter server. Only the members that are asked for are downloaded. */
import { ServerConnection } from "@jupyterlab/services";
import { unzip, type Reader, type ZipEntry } from "unzipit";
import type { Request } from "../document/schema";
import type { Channel, RawReply } from "../kernel/channel";
import { StoredTensor } from "./safetensors";

const MOST_BYTES = 400 * 2 ** 20;

/** Reads stretches of one version of a file, and refuses once the file is another. */
class RangeReader implements Reader {
  private stamp?: string;

  constructor(
    private readonly url: string,
    private readonly settings: ServerConnection.ISettings,
  ) {}

  async getLength(): Promise<number> {
    return (await this.get(0, 1)).size;
  }

  async read(offset: number, length: number): Promise<Uint8Array<ArrayBuffer>> {
    return length ? (await this.get(offset, length)).bytes : new Uint8Array();
  }

  private async get(offset: number, length: number) {
    const headers = { Range: `bytes=${offset}-${offset + length - 1}` };
    const init: RequestInit = { headers, cache: "no-store" };
    const response = await ServerConnection.makeRequest(this.url, init, this.settings);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const bytes = new Uint8Array(await response.arrayBuffer());
    // A server may send the whole file in place of a range.
    const total = response.headers.get("Content-Range")?.split("/")[1];
    const size = total ? Number(total) : bytes.length;
    const stamp = `${size} ${response.headers.get("Last-Modified")}`;
    if ((this.stamp ??= stamp) !== stamp)
      throw new Error("The file has changed. Choose File, then Reload Trace from Disk.");
    return { size, bytes: total ? bytes : bytes.slice(offset, offset + length) };
  }
}

export class TraceArchive implements Channel {
  readonly source = "file";
  private last?: { name: string; tensor: StoredTensor };

  private constructor(private readonly entries: Record<string, ZipEntry>) {}

  static async open(url: string, settings: ServerConnection.ISettings): Promise<TraceArchive> {
    const reader = new RangeReader(url, settings);
    await reader.getLength(); // An error of the server is not to pass for a damaged file.
    const { entries } = await unzip(reader).catch(() => {
      throw new Error("it is cut short, or is not a trace file");
    });
    return new TraceArchive(entries);
  }

  /** The document to draw. Format version 1 has it in the manifest. */
  async document(): Promise<unknown> {
    const name = "view.json" in this.entries ? "view.json" : "trace.json";
    const json: unknown = JSON.parse(new TextDecoder().decode(await this.member(name)));
    if (name === "trace.json" && Object(json).version === 2)
      throw new Error("it has no view.json. Load it with tracelab.load, and save it again");
    return json;
  }

  async send(request: Request, step?: number): Promise<RawReply> {
    if (request.type !== "slice" && request.type !== "find")
      throw new Error("That needs a kernel. Open the file with tracelab.load.");
    // A watch has its failing step's tensors at the top, and each spike's in a folder of its own.
    const folder = `spikes/${step}/`;
    const isSpike = Object.keys(this.entries).some((name) => name.startsWith(folder));
    const name = `${isSpike ? folder : ""}tensors/${request.subject.value}.safetensors`;
    if (this.last?.name !== name)
      this.last = { name, tensor: new StoredTensor(await this.member(name)) };
    const { tensor } = this.last;
    if (request.type === "find") return { json: { index: tensor.find(request) }, buffers: [] };
    const { shape, data } = tensor.window(request.starts, request.counts, request.axes);
    return { json: { shape }, buffers: [new DataView(data.buffer)] };
  }

  /** unzipit stops a member that unpacks to more than its stated size. */
  private async member(name: string): Promise<ArrayBuffer> {
    const entry = this.entries[name];
    if (!entry) throw new Error(`it has no ${name}`);
    if (entry.size > MOST_BYTES) throw new Error(`its ${name} is larger than 400 MB`);
    return entry.arrayBuffer();
  }
}
