// What a source does not record is asked, and never guessed.
#pragma once

#include "converters/assemble/export_options.h"
#include "optimizers/run.h"

namespace onnx_resume {

// Takes the plain answers if the user has allowed that, records what they said, and refuses with all that stays open.
void SettleQuestions(const ExportOptions& options, Run& run);

// With the option that answers it, as the command takes it or as a keyword.
std::string TextOf(const OpenQuestion& question, bool as_keyword = false);

// A run that has not begun has no curve to leave, so whatever has a plain answer needs none.
void AskNothingOfNewRun(Run& run);

}  // namespace onnx_resume
