import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, WidgetTracker } from "@jupyterlab/apputils";
import type { DocumentWidget } from "@jupyterlab/docregistry";
import { INotebookTracker, NotebookActions } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { MIME, registry } from "../kernel/transport";
import { NotebookLinks, preferences } from "./cells";
import { landOnExplorers } from "./landing";
import { SidePanel } from "./panel";
import { OutputWidget, loadExplorer, outputs } from "./renderer";
import { NoContentFactory, ViewerFactory } from "./viewer";

const ID = "tracelab:plugin";
const OPEN_PANEL = "tracelab:open-side-panel";
const TOGGLE_ANNOTATIONS = "tracelab:toggle-annotations";
const BEFORE_WIDGETS = -20; // The widget renderer has rank -10, and never falls back.

function renderOutputs(
  app: JupyterFrontEnd,
  rendermime: IRenderMimeRegistry,
  notebooks: INotebookTracker,
): void {
  registry.explorers.set(VERSION, loadExplorer);
  // It is safe for untrusted notebooks: the snapshot is validated, and drawn only as text and shapes.
  rendermime.addFactory(
    { safe: true, mimeTypes: [MIME], createRenderer: () => new OutputWidget(app) },
    BEFORE_WIDGETS,
  );
  notebooks.widgetAdded.connect((_, panel) => {
    const own = () => [...outputs].filter((output) => output.notebook === panel);
    const disconnect = () => own().forEach((output) => output.disconnect());
    panel.context.saveState.connect((_, state) => {
      if (state === "started") own().forEach((output) => output.renewSnapshot());
    });
    panel.sessionContext.kernelChanged.connect((_, { oldValue }) => oldValue && disconnect());
    panel.sessionContext.statusChanged.connect(
      (_, status) => /restarting|dead|terminating/.test(status) && disconnect(),
    );
  });
  // Graphviz can load while the kernel works.
  NotebookActions.executionScheduled.connect((_, { cell }) => {
    if (/%trace|tracelab/.test(cell.model.sharedModel.getSource()))
      void loadExplorer().then(({ warmUp }) => warmUp());
  });
}

function addSidePanel(app: JupyterFrontEnd, notebooks: INotebookTracker): void {
  let panel: SidePanel | undefined;
  const chosen = () => {
    const inNotebook = [...outputs].filter(
      ({ notebook }) => notebook && notebook === notebooks.currentWidget,
    );
    return (
      inNotebook.find(({ node }) => notebooks.activeCell?.node.contains(node)) ?? inNotebook.at(-1)
    );
  };
  app.commands.addCommand(OPEN_PANEL, {
    label: "Open Trace in Side Panel",
    describedBy: { args: { type: "object", properties: {} } },
    isEnabled: () => chosen() !== undefined,
    execute() {
      const output = chosen();
      if (!output?.notebook || !output.cell) return;
      const place = [...outputs].filter(({ cell }) => cell === output.cell).indexOf(output);
      panel?.dispose();
      panel = new SidePanel(app, output.notebook, output.cell.model.id, place);
      app.shell.add(panel, "right", { rank: 900 });
      app.shell.activateById(panel.id);
    },
  });
}

async function addSettings(app: JupyterFrontEnd, registry: ISettingRegistry): Promise<void> {
  app.commands.addCommand(TOGGLE_ANNOTATIONS, {
    label: "Show Trace Shapes and Findings in Cells",
    describedBy: { args: { type: "object", properties: {} } },
    isToggled: () => preferences.annotateCells,
    execute: () => registry.set(ID, "annotateCells", !preferences.annotateCells),
  });
  const settings = await registry.load(ID);
  const apply = () => {
    Object.assign(preferences, settings.composite);
    NotebookLinks.redrawAll();
  };
  settings.changed.connect(apply);
  apply();
}

function addFileViewer(app: JupyterFrontEnd, restorer: ILayoutRestorer | null): void {
  const factory = new ViewerFactory(app.serviceManager.contents);
  const tracker = new WidgetTracker<DocumentWidget>({ namespace: "tracelab" });
  app.docRegistry.addFileType({
    name: "tracelab",
    displayName: "Trace",
    extensions: [".tracelab"],
    fileFormat: "base64",
  });
  app.docRegistry.addModelFactory(new NoContentFactory());
  app.docRegistry.addWidgetFactory(factory);
  factory.widgetCreated.connect((_, widget) => void tracker.add(widget));
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: factory.name }),
    name: ({ context }) => context.path,
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "Shows tracelab's explorer, and ties it to the notebook's cells.",
  autoStart: true,
  requires: [IRenderMimeRegistry, INotebookTracker, ISettingRegistry],
  optional: [ICommandPalette, ILayoutRestorer],
  activate(
    app: JupyterFrontEnd,
    rendermime: IRenderMimeRegistry,
    notebooks: INotebookTracker,
    settings: ISettingRegistry,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    renderOutputs(app, rendermime, notebooks);
    landOnExplorers();
    addSidePanel(app, notebooks);
    addFileViewer(app, restorer);
    void addSettings(app, settings);
    for (const command of [OPEN_PANEL, TOGGLE_ANNOTATIONS])
      palette?.addItem({ command, category: "tracelab" });
  },
};

export default plugin;
