// In place of the trainer's, which needs ONNX Runtime.
#include "plugin/trainer/initialization.h"

#include "base/refusal.h"
#include "onnx_ext/run/foreign_run.h"

namespace onnx_resume {

bool InitializeIfNew(Model& model) {
  if (!AwaitsInitialization(model)) return false;
  Refuse(
      Unsupported("the file's initialization graph has not run yet, and the lite library cannot run it. Link "
                  "onnx_resume::onnx_resume, or use the command."));
}

}  // namespace onnx_resume
