#include "base/platform/system.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/refusal.h"

#ifdef ONNX_RESUME_LINUX
#include <malloc.h>
#endif

namespace onnx_resume::platform {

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

std::pmr::memory_resource* AlignedMemory() {
  class Resource final : public std::pmr::memory_resource {
    void* do_allocate(size_t size, size_t /*alignment*/) override { return AllocateAligned(size); }
    void do_deallocate(void* memory, size_t /*size*/, size_t /*alignment*/) override { std::free(memory); }
    bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
  };
  static auto* const resource = new Resource;
  return resource;
}

bool MatchesGlob(const std::string& glob, const std::string& name) {
  return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

void* LoadSymbol(const std::filesystem::path& library, const char* symbol) {
  // A bare name would be searched for among the system's libraries.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) Refuse(Invalid("the library cannot be loaded: ", dlerror()));
  return dlsym(handle, symbol);
}

std::filesystem::path LibraryThatExports(const char* symbol) {
  Dl_info info{};
  const void* address = dlsym(RTLD_DEFAULT, symbol);
  return address && dladdr(address, &info) != 0 && info.dli_fname ? info.dli_fname : "";
}

void SetVariableIfUnset(const char* name, const char* value) { setenv(name, value, /*overwrite=*/0); }

bool ErrorsGoToTerminal() { return isatty(STDERR_FILENO) != 0; }

void TuneProcess() {
#if defined(ONNX_RESUME_LINUX) && defined(M_MXFAST)
  // Merging the small free blocks later takes longer than merging each at once.
  mallopt(M_MXFAST, 0);
  // Without it, the date of each member of a zip archive reads the time zone's file again.
  SetVariableIfUnset("TZ", ":/etc/localtime");
#endif
}

void SurviveFileSizeLimit() { std::signal(SIGXFSZ, SIG_IGN); }

}  // namespace onnx_resume::platform
