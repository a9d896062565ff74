import js from "@eslint/js";
import ts from "typescript-eslint";

// The scripts of tests/browser/hosts get their globals from a page, from VS Code and from their build.
const hosts = { files: ["**/*.js"], rules: { "no-undef": "off" } };

export default ts.config(
  { ignores: ["lib", "build"] },
  js.configs.recommended,
  ts.configs.strict,
  hosts,
);
