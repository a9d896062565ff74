/** A few lines of faulty code for a kind of finding, with their fix. It starts folded. */
import { exampleOf } from "../../document/examples";

export function Example({ kind }: { kind: string }) {
  const example = exampleOf(kind);
  if (!example) return null;
  return (
    <details class="tl-example" key={kind}>
      <summary>An example of this mistake</summary>
      <pre tabIndex={0}>
        {example.lines.map((line) => {
          const Line = line.startsWith("-") ? "del" : line.startsWith("+") ? "ins" : "span";
          return <Line>{line}</Line>;
        })}
      </pre>
      <p class="tl-quiet tl-small">
        − is faulty, and + is mended. For the faulty code tracelab says: {example.headline}
      </p>
    </details>
  );
}
