// `./dev lint` runs it from the repository's root.
import javascript from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  { ignores: ["**/dist/"] },
  javascript.configs.recommended,
  { languageOptions: { globals: { ...globals.browser, ...globals.node } } },
  ...typescript.configs.recommendedTypeChecked.map((config) => ({ ...config, files: ["**/*.ts"] })),
  { files: ["**/*.ts"], languageOptions: { parserOptions: { projectService: true } } },
];
