import base from "./base.css";
import frame from "./frame.css";
import graph from "./graph.css";
import inspector from "./inspector.css";
import covers from "./covers.css";
import table from "./table.css";
import reading from "./reading.css";
import profile from "./profile.css";
import plots from "./plots.css";
import narrow from "./narrow.css";

export default [base, frame, graph, inspector, covers, table, reading, profile, plots, narrow].join(
  "\n",
);
