#include "base/checksum.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

namespace onnx_resume {

RunningChecksum Xxh3() {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  return [state](std::string_view part) mutable {
    XXH3_64bits_update(&state, part.data(), part.size());
    return XXH3_64bits_digest(&state);
  };
}

}  // namespace onnx_resume
