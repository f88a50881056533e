const element = (id) => document.getElementById(id);

// Each result is at its own step. One that was skipped leaves a gap.
export function drawCurve(results) {
  const isDrawn = (result) => result && !result.skipped && Number.isFinite(result.loss);
  const losses = results.filter(isDrawn).map(({ loss }) => loss);
  const [low, high] = [losses.reduce((a, b) => Math.min(a, b), 0), losses.reduce((a, b) => Math.max(a, b), 0)];
  const [first, last] = [results[0]?.step, results.at(-1)?.step];
  const point = ({ step, loss }) =>
    `${60 + (720 * (step - first)) / (last - first || 1)},${280 - (260 * (loss - low)) / (high - low || 1)}`;
  // A line of no length shows a point that stands alone.
  const segment = (result, i) => (isDrawn(results[i - 1]) ? `L${point(result)}` : `M${point(result)}h0`);
  element("curve").setAttribute("d", results.map((result, i) => (isDrawn(result) ? segment(result, i) : "")).join(""));
  const labels = { top: high.toPrecision(3), bottom: low && low.toPrecision(3), first, last };
  for (const [id, text] of Object.entries(labels)) element(id).textContent = losses.length > 0 ? text : "";
}
