/** The tensor viewer. It fetches only the window that it shows. */
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { axesOf, labelsOf } from "../../document/axes";
import type { FindRequest, Request } from "../../document/schema";
import { formatNumber, numel } from "../../format";
import { useStore } from "../../state/context";
import { PATIENCE_MS, WAITING, type TensorPane } from "../../state/store";
import { copy } from "../clipboard";
import { Shape } from "../Shape";
import { regionsOf, withinOneHead } from "../whatif/regions";
import { WhatIf, WhatIfButton } from "../whatif/WhatIf";
import { diverging, fullLimit, robustLimit } from "./colours";
import { Sides, Sliders, nameOfAxis } from "./Controls";
import { Jump } from "./Jump";
import { Panels, type Window } from "./Panels";
import { attentionAxes, defaultAxes, isInside, windowAround, windowCounts } from "./slices";

export function Tensor({ value: id, call, title, hasExpression, attention }: TensorPane) {
  const store = useStore();
  const { doc } = store.state;
  const own = doc.values[id];
  const value =
    own && attention ? { ...own, shape: attention.shape, axes: attention.axes, stats: null } : own;
  const subject = { value: id, call: call ?? null, attention: attention?.ops ?? [] };
  const [clicked, setPicked] = useState<number[]>();
  const [isAsking, setAsking] = useState(false);
  const shape = value?.shape.map((size) => size ?? 0) ?? [];
  const dims = value ? axesOf(doc, value) : [];
  const roles = dims.map(({ role }) => role);
  const firstAxes = (attention ? attentionAxes : defaultAxes)(shape, roles);
  const [axes, setAxes] = useState(firstAxes);
  const [wanted, setWanted] = useState(shape.map(() => 0));
  const [window, setWindow] = useState<Window>();
  const [cursor, setCursor] = useState<number[]>();
  const [message, setMessage] = useState("");
  const [isWaiting, setWaiting] = useState(false);
  // Among few keys the largest weights are the point. Among many they would wash out the rest.
  const [isRobust, setRobust] = useState(!attention || (shape[firstAxes.columns ?? 0] ?? 0) > 32);
  const [isPerPanel, setPerPanel] = useState(false);
  const close = useRef<HTMLButtonElement>(null);
  const showsHeads = roles[axes.panels ?? -1] === "heads";
  const counts = windowCounts(shape, axes, showsHeads);
  const starts = wanted.map((start, dim) =>
    Math.max(Math.min(start, (shape[dim] ?? 0) - (counts[dim] ?? 1)), 0),
  );

  // An edit is never of a cell that has gone out of sight.
  const picked = clicked && isInside(clicked, { starts, counts }) ? clicked : undefined;
  // A value that an op handed on untouched has the tensor of the one that it got.
  const stored = { ...subject, value: value?.same_as ?? id };

  async function ask<Asked extends Request>(request: Asked) {
    const waiting = setTimeout(() => setWaiting(true), PATIENCE_MS);
    try {
      if (!store.kernel) throw new Error("Tensor contents need a re-run.");
      return await store.kernel.request(request);
    } catch (error) {
      setMessage((error as Error).message);
    } finally {
      clearTimeout(waiting);
      setWaiting(false);
    }
  }

  useEffect(() => close.current?.focus({ preventScroll: true }), []);
  useEffect(() => {
    if (value && !value.shape.includes(null) && !numel(value))
      return setMessage("The tensor is empty.");
    let isCurrent = true;
    const order = [axes.panels, axes.rows, axes.columns].filter((dim) => dim !== undefined);
    void ask({ type: "slice", subject: stored, starts, counts, axes: order }).then((reply) => {
      const bytes = reply?.buffers[0];
      if (!bytes || !isCurrent) return;
      const data = new Float64Array(
        bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength),
      );
      setWindow({ data, starts, counts, axes });
    });
    return () => void (isCurrent = false);
  }, [starts.join(), axes]);

  function goTo(index: number[]) {
    if (!isInside(index, { starts, counts })) setWanted(windowAround(index, shape, counts));
    setCursor(index);
    setPicked(index);
    setMessage("");
  }

  async function find(wanted: FindRequest["wanted"]) {
    const is_complex = Boolean(value?.dtype.includes("complex"));
    const reply = await ask({ type: "find", subject: stored, wanted, is_complex });
    if (reply?.row.index) goTo(reply.row.index);
    else if (reply) setMessage("The tensor has no finite number.");
  }

  function enlarge(place: number) {
    setWanted(starts.with(axes.panels ?? 0, place));
    setAxes({ ...axes, panels: undefined });
  }

  function whatIf() {
    const regions = regionsOf(shape, roles, { starts, counts, axes }, picked);
    if (subject.attention.length < 2) return <WhatIf subject={subject} regions={regions} />;
    // Heads that the code computes one by one are edited one by one.
    const heads = roles.indexOf("heads");
    const head = picked?.[heads];
    return (
      <WhatIf
        subject={{ ...subject, attention: subject.attention.slice(head ?? 0, (head ?? 0) + 1) }}
        regions={withinOneHead(regions, heads, head)}
      />
    );
  }

  async function copyExpression() {
    const text = (await ask({ type: "expression", subject }))?.row.text;
    if (!text) return;
    setMessage(`${await copy(text)}: ${text}`);
  }

  const limitOf = isRobust ? robustLimit : fullLimit;
  const limit = useMemo(() => (window ? limitOf(window.data) : 0), [window, isRobust]);
  if (!value) return null;
  const canAttribute =
    id >= 0 && !attention && doc.can_rerun && store.kernel?.isLive && value.dtype.includes("float");
  const hasPanels = (window?.counts[window.axes.panels ?? -1] ?? 1) > 1;
  const ownLimit = isPerPanel && hasPanels ? limitOf : undefined;
  return (
    <div
      class="tl-cover tl-tensor"
      data-panel="tensor"
      role="group"
      aria-label={`Contents of ${title}`}
    >
      <div class="tl-controls">
        <b title={title}>{title}</b>
        <span class="tl-quiet">
          {value.dtype} {value.dtype.includes("complex") && "(magnitudes)"}
        </span>
        {hasExpression && store.kernel?.isLive && (
          <button onClick={copyExpression}>Copy expression</button>
        )}
        {id >= 0 && <WhatIfButton isOpen={isAsking} onClick={() => setAsking(!isAsking)} />}
        <button ref={close} onClick={() => store.set({ pane: "graph" })}>
          Close
        </button>
      </div>
      <p class="tl-quiet tl-named-shape">
        <Shape value={value} form="long" />
        {attention?.is_derived && (
          <span title="The fused op keeps no weights. These come from its queries, keys and mask.">
            . Derived, before dropout.
          </span>
        )}
      </p>
      <div class="tl-controls tl-wrap">
        {!attention && <Sides dims={dims} axes={axes} onChange={setAxes} />}
        <Sliders dims={dims} starts={starts} counts={counts} onChange={setWanted} />
        {axes.panels === undefined && firstAxes.panels !== undefined && (
          <button onClick={() => setAxes(firstAxes)}>Back to all</button>
        )}
        <Jump value={value} shape={shape} onIndex={goTo} onFind={find} onMistake={setMessage} />
      </div>
      {isAsking && whatIf()}
      {isWaiting && (
        <p class="tl-remark tl-warning" data-waiting>
          {store.kernel?.isLive ? WAITING : "Reading the file…"}{" "}
          {window && "The numbers below are those of the last window."}
        </p>
      )}
      {window && (
        <Panels
          window={window}
          limit={limit}
          ownLimit={ownLimit}
          cursor={cursor}
          picked={picked}
          names={dims.map(nameOfAxis)}
          labels={labelsOf(doc, dims)}
          onCursor={setCursor}
          onPick={setPicked}
          onEnlarge={enlarge}
          isSingle={value.dtype !== "float64"}
          isMasked={value.is_masked}
          isFitted={Boolean(attention) || roles[window.axes.panels ?? -1] === "heads"}
        />
      )}
      <div class="tl-controls tl-wrap" data-scale>
        <span>{ownLimit ? "−limit" : formatNumber(-limit, 3)}</span>
        <span
          class="tl-ramp"
          style={{
            background: `linear-gradient(90deg, ${[-1, 0, 1].map((at) => diverging(at, 1)).join()})`,
          }}
        />
        <span>{ownLimit ? "limit" : formatNumber(limit, 3)}</span>
        <label title="Outliers and the values of a mask do not set the scale">
          <input type="checkbox" checked={isRobust} onChange={() => setRobust(!isRobust)} /> Robust
          range
        </label>
        {hasPanels && (
          <label>
            <input type="checkbox" checked={isPerPanel} onChange={() => setPerPanel(!isPerPanel)} />{" "}
            A scale for each panel
          </label>
        )}
      </div>
      {!attention && (
        <span class="tl-quiet tl-small">
          The scale is this window's. Beyond it a cell is violet or pink.{" "}
          {value.is_masked ? "A mask's inf is grey." : "NaN is a black ×, and inf is green."}
        </span>
      )}
      {canAttribute && (
        <div>
          <button
            disabled={!picked && shape.length > 0}
            onClick={() => store.attribute(id, picked ?? [], title)}
          >
            Colour by gradient × activation for{" "}
            {picked || !shape.length ? `[${picked?.join(", ") ?? ""}]` : "a cell that you click"}
          </button>
        </div>
      )}
      <code role="status">{message}</code>
    </div>
  );
}
