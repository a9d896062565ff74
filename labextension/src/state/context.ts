/** Gives the views of one explorer their store, and draws them again when it changes. */
import { createContext } from "preact";
import { useContext, useEffect, useMemo, useState } from "preact/hooks";
import type { Doc } from "../document/document";
import type { Host } from "../host";
import type { Kernel } from "../kernel/kernel";
import { Store } from "./store";

export const StoreContext = createContext<{ store: Store } | undefined>(undefined);

/** For a view that also shows outside an explorer. */
export const useStoreIfAny = (): Store | undefined => useContext(StoreContext)?.store;

export function useStore(): Store {
  const store = useStoreIfAny();
  if (!store) throw new Error("A view is outside its explorer");
  return store;
}

export function useNewStore(doc: Doc, kernel?: Kernel, host?: Host): Store {
  const store = useMemo(() => new Store(doc), []);
  const [, redraw] = useState({});
  Object.assign(store, { kernel, host, onChange: () => redraw({}) });
  useEffect(() => {
    if (store.state.doc !== doc) void store.replace(doc);
    if (store.state.panel === "selection") return;
    const alarm = doc.findings.find(({ severity }) => severity !== "note");
    const first = doc.diff?.first ?? null;
    const { isFirstPicture } = store.state;
    if (first !== null)
      void store.reveal({ kind: "op", index: first }, { panel: "verdict", isFirstPicture });
    else if (alarm && !doc.diff) void store.showFinding(alarm, "verdict", isFirstPicture);
  }, [doc]);
  return store;
}
