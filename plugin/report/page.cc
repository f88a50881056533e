#include "plugin/report/page.h"

#include <absl/strings/str_format.h>

#include "base/bands.h"
#include "base/refusal.h"
#include "plugin/report/describe.h"
#include "plugin/report/markup.h"
#include "plugin/report/schedule_chart.h"

namespace onnx_resume::report {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8883; --quiet: color-mix(in srgb, currentColor 65%, transparent) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .5rem }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem; border-bottom: 1px solid var(--faint) }
h3 { font-size: 1rem; margin: 1rem 0 .3rem }
dl { display: grid; grid-template-columns: 8rem minmax(0, 1fr); gap: .15rem 1rem; margin: 0 }
dt, th, figcaption, .slot td:first-child { color: var(--quiet) }
dd, figure { margin: 0 }
figure > svg { display: block; width: calc(100% - 4.75rem); margin-left: 3.75rem }
svg { overflow: visible }
figure ul { list-style: none; display: flex; flex-wrap: wrap; gap: 0 1.5rem; margin: 0; padding: 0 }
figure i { display: inline-block; width: 1rem; margin-right: .4rem; vertical-align: middle; border-top: 3px solid }
svg text { font-size: 12px; fill: var(--quiet) }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; vector-effect: non-scaling-stroke }
circle { fill: currentColor; stroke: Canvas }
.grid { stroke: var(--faint) }
.now { stroke: var(--quiet) }
.now, .unsure { stroke-dasharray: 4 3 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
thead { position: sticky; top: 0; background: Canvas; box-shadow: 0 1px var(--faint) }
th, td { padding: .1rem .6rem .1rem 0; text-align: left; vertical-align: top }
td + td, th { overflow-wrap: normal }
th:nth-child(n+4), td:nth-child(n+4) { text-align: right }
tbody { border-top: 1px solid var(--faint) }
.slot td:first-child { padding-left: 1.2rem }
.alarm { color: #e03131; font-weight: 600 }
@media (max-width: 40rem) {
  dl { display: block }
  dd { margin-bottom: .4rem }
  table, thead, tbody { display: block }
  tr { display: grid; grid-template-columns: minmax(0, 1fr) 4.9rem 4.9rem; font-size: 14px }
  th, td, td + td { padding: 0; overflow-wrap: anywhere }
  .weight td:first-child, th:first-child { grid-column: 1 / -1; font-weight: 600 }
  .weight td:nth-child(3), th:nth-child(3) { grid-column: 1 / -1; order: 1; color: var(--quiet) }
  .slot td:nth-child(2), .slot td:nth-child(3) { display: none }
}
</style>
)";

std::string Definitions(const Fields& fields) {
  std::string list = "<dl>\n";
  for (const auto& [label, value] : fields)
    absl::StrAppend(&list, "<dt>", Escaped(label), "</dt><dd>", Escaped(value), "</dd>\n");
  return list + "</dl>\n";
}

std::string Row(std::string_view kind, const std::string& name, const Tensor& tensor, std::string_view group) {
  const Magnitude magnitude = MagnitudeOf(tensor);
  const std::string alarm = magnitude.not_finite > 0
                                ? absl::StrCat(R"( <span class="alarm">)", magnitude.not_finite, " not finite</span>")
                                : "";
  return absl::StrFormat("<tr class=\"%s\"><td>%s%s</td><td>%s%s</td><td>%s</td><td>%.4g</td><td>%.4g</td></tr>\n",
                         kind, Escaped(name), alarm, NameOf(tensor.dtype()), ShapeText(tensor.shape()), Escaped(group),
                         magnitude.norm, magnitude.largest);
}

std::string SlotTable(const Run& run, std::string_view ungrouped) {
  std::string table =
      "<table>\n<thead><tr><th>Weight and optimizer state</th><th>Type</th><th>Group</th><th>L2 "
      "norm</th><th>Largest</th></tr>"
      "</thead>\n";
  const std::vector<std::string> groups = GroupNames(run);
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    const Parameter& parameter = run.parameters[i];
    At(parameter.name, [&] {
      table += "<tbody>" + Row("weight", parameter.name, parameter.value, groups[i].empty() ? ungrouped : groups[i]);
      for (const auto& [slot, tensor] : parameter.slots) table += Row("slot", slot, tensor, "");
      table += "</tbody>\n";
    });
  }
  return table + "</table>\n";
}

}  // namespace

std::string Page(const Run& run, const std::string& title, const Obstacles& obstacles) {
  std::string page = absl::StrCat(kHead, "<title>", Escaped(title), "</title>\n<h1>", Escaped(title), "</h1>\n");
  if (!obstacles.to_resume.empty())
    absl::StrAppend(&page, R"(<p class="alarm">It cannot be resumed as it is: )", Escaped(obstacles.to_resume),
                    "</p>\n");
  page += Definitions(RunFields(run, obstacles));
  if (!run.optimizers.empty())
    absl::StrAppend(&page, "<h2>Schedule</h2>\n", ScheduleCharts(run), "<h2>Parameter groups</h2>\n");
  for (const auto& [heading, fields] : GroupSections(run))
    absl::StrAppend(&page, "<h3>", Escaped(heading), "</h3>\n", Definitions(fields));
  page +=
      run.assumptions.empty() ? "<h2>Assumptions</h2>\n<p>Nothing was assumed.</p>\n" : "<h2>Assumptions</h2>\n<ul>\n";
  for (const std::string& assumption : run.assumptions) absl::StrAppend(&page, "<li>", Escaped(assumption), "</li>\n");
  return absl::StrCat(page, run.assumptions.empty() ? "" : "</ul>\n", "<h2>Weights and optimizer state</h2>\n",
                      SlotTable(run, obstacles.OrUnknown("not trained")), "</html>\n");
}

}  // namespace onnx_resume::report
