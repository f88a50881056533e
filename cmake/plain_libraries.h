// Included first under a sanitizer. Abseil, protobuf and ONNX were built without one, so their headers must not learn
// of it: they would lay out their classes otherwise than the libraries do.
#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
