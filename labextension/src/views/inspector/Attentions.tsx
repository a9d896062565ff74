/** The way from a node to the weights of each attention inside it. */
import type { AttentionView } from "../../document/schema";
import { useStore } from "../../state/context";

export function Attentions({ attentions }: { attentions: AttentionView[] }) {
  const store = useStore();
  const { doc } = store.state;
  return (
    <>
      {attentions.map((attention) => {
        const { value, path, ops, is_derived, shape } = attention;
        const stored = doc.values[value];
        // A saved file has only the tensors that the code made, in the shapes that it gave them.
        const isStored = !is_derived && ops.length === 1 && !stored?.absence;
        if (!store.kernel || !(store.kernel.isLive || isStored)) return null;
        const isAsShown = store.kernel.isLive || stored?.shape.length === shape.length;
        const place = ops.length > 1 ? `${ops.length} heads` : path;
        const pane = {
          value,
          title: `${place && `${place}: `}attention weights`,
          hasExpression: true,
          attention: isAsShown ? attention : undefined,
        };
        return (
          <p class="tl-controls">
            <button class="tl-link" onClick={() => store.set({ pane })}>
              View attention weights
            </button>
            <span class="tl-quiet">
              {attentions.length > 1 ? place || `op ${ops[0]}` : shape.join("×")}
            </span>
          </p>
        );
      })}
    </>
  );
}
