#include "base/platform/system.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/refusal.h"

namespace onnx_resume::platform {
namespace {

volatile std::sig_atomic_t stop_requested = 0;

// A second Ctrl-C ends the process at once. Schedulers and `timeout` may send the other signals more than once.
void RequestStop(int signal) {
  stop_requested = 1;
  if (signal == SIGINT) std::signal(signal, SIG_DFL);
}

}  // namespace

char* AllocateAligned(size_t size) {
  constexpr size_t kCacheLine = 64;
  void* memory = nullptr;
  if (posix_memalign(&memory, size < kHugePage ? kCacheLine : kHugePage, std::max(size, kCacheLine)) != 0)
    throw std::bad_alloc();
#ifdef ONNX_RESUME_LINUX
  if (size >= kHugePage) madvise(memory, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(memory);
}

bool MatchesGlob(const std::string& glob, const std::string& name) {
  return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

void* LoadSymbol(const std::filesystem::path& library, const char* symbol) {
  // A bare name would be searched for among the system's libraries.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) Refuse(Invalid("the plugin cannot be loaded: ", dlerror()));
  return dlsym(handle, symbol);
}

bool ErrorsGoToTerminal() { return isatty(STDERR_FILENO) != 0; }

void SurviveFileSizeLimit() { std::signal(SIGXFSZ, SIG_IGN); }

void WatchForStop() {
  std::signal(SIGINT, RequestStop);
  std::signal(SIGTERM, RequestStop);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, RequestStop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
}

bool StopIsRequested() { return stop_requested != 0; }

}  // namespace onnx_resume::platform
