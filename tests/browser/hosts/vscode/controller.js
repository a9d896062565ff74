/** Opens the folder's notebook, runs its cells on the tests' kernel, and shows what they display. */
import { NotebookCellOutput, NotebookCellOutputItem, Uri, notebooks, window, workspace } from "vscode";
import { connect } from "../connect.js";

const itemsOf = (data) =>
  Object.entries(data).map(([type, value]) =>
    type.endsWith("json")
      ? NotebookCellOutputItem.json(value, type)
      : NotebookCellOutputItem.text(value, type),
  );

export async function activate() {
  const kernel = connect(JUPYTER, false);
  const controller = notebooks.createNotebookController("tests", "jupyter-notebook", "Tests");

  async function run(cell) {
    const execution = controller.createNotebookCellExecution(cell);
    const outputs = new Map();
    execution.start();
    await execution.clearOutput();
    const future = kernel.requestExecute({ code: cell.document.getText(), allow_stdin: true });
    future.onIOPub = async ({ header, content }) => {
      const id = content.transient?.display_id;
      if (["display_data", "execute_result"].includes(header.msg_type)) {
        outputs.set(id, new NotebookCellOutput(itemsOf(content.data)));
        await execution.appendOutput(outputs.get(id));
      } else if (header.msg_type === "update_display_data")
        await execution.replaceOutputItems(itemsOf(content.data), outputs.get(id));
    };
    execution.end((await future.done).content.status === "ok");
  }

  controller.executeHandler = async (cells) => {
    for (const cell of cells) await run(cell);
  };
  const file = Uri.joinPath(workspace.workspaceFolders[0].uri, "saved.ipynb");
  await window.showNotebookDocument(await workspace.openNotebookDocument(file));
}
