/** What a widget shows where the explorer cannot run: the output's static form. */

/** `form` is HTML from the widget's state, which is where this code itself comes from. */
export function drawFallback(form: string, sentence: string): HTMLElement {
  const root = document.createElement("div");
  root.dataset.tracelabFallback = "";
  // A host may put a widget on white whatever its theme, so the text brings its background.
  root.style.cssText =
    "background:var(--vscode-editor-background,var(--colab-primary-surface-color));" +
    "color:var(--vscode-editor-foreground,var(--colab-primary-text-color,var(--jp-ui-font-color0)))";
  root.append(Object.assign(document.createElement("p"), { textContent: sentence }));
  root.insertAdjacentHTML("beforeend", form);
  return root;
}
