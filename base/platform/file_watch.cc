#include "base/platform/file_watch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <set>

#include "base/refusal.h"

namespace onnx_resume::platform {
namespace {

// The handler may lock it: the fault comes from a read of mapped bytes, and none is made under the lock.
struct Watches {
  std::mutex mutex;
  std::set<FileWatch*> all;
  std::atomic<bool> has_had_any = false;
  struct sigaction earlier_handler{};
  size_t page_size = sysconf(_SC_PAGESIZE);
};

Watches& TheWatches() {
  static auto* watches = new Watches;
  return *watches;
}

void OnBusError(int signal, siginfo_t* details, void* /*context*/) {
  Watches& watches = TheWatches();
  if (details->si_code == BUS_ADRERR) {
    const std::scoped_lock lock(watches.mutex);
    const auto* address = static_cast<const char*>(details->si_addr);
    if (std::ranges::any_of(watches.all, [&](FileWatch* watch) { return watch->FillWithZeros(address); })) return;
  }
  // A fault comes again by itself, and a signal that was sent does not.
  sigaction(signal, &watches.earlier_handler, nullptr);
  watches.earlier_handler = {};  // That one may hand it back.
  if (details->si_code <= 0) std::raise(signal);
}

}  // namespace

FileWatch::FileWatch(const std::filesystem::path& path, const struct stat& facts, std::string_view mapped)
    : path_(std::filesystem::absolute(path)), facts_(facts), mapped_(mapped) {
  Watches& watches = TheWatches();
  watches.has_had_any = true;
  KeepHandler();
  const std::scoped_lock lock(watches.mutex);
  watches.all.insert(this);
}

void FileWatch::KeepHandler() {
  Watches& watches = TheWatches();
  if (!watches.has_had_any) return;
  const std::scoped_lock lock(watches.mutex);
  struct sigaction handler{};
  struct sigaction present{};
  handler.sa_sigaction = OnBusError;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &handler, &present);
  if (present.sa_sigaction != OnBusError) watches.earlier_handler = present;
}

FileWatch::~FileWatch() {
  const std::scoped_lock lock(TheWatches().mutex);
  TheWatches().all.erase(this);
}

bool FileWatch::FillWithZeros(const char* address) {
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(mapped_.data());
  if (offset >= mapped_.size()) return false;
  has_lost_pages_ = true;
  const std::string_view rest = mapped_.substr(offset - offset % TheWatches().page_size);
  return mmap(const_cast<char*>(rest.data()), rest.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED;
}

void FileWatch::RequireUnchanged() const {
  // A file that was removed, or replaced by a rename, lives on in the mapping.
  struct stat now{};
  const bool is_in_place = stat(path_.c_str(), &now) == 0 && now.st_dev == facts_.st_dev && now.st_ino == facts_.st_ino;
  const bool is_as_it_was = now.st_size == facts_.st_size && now.st_mtim.tv_sec == facts_.st_mtim.tv_sec &&
                            now.st_mtim.tv_nsec == facts_.st_mtim.tv_nsec;
  if (!has_lost_pages_ && (!is_in_place || is_as_it_was)) return;
  Refuse(absl::UnavailableError(
      absl::StrCat(path_.string(),
                   " has been written to since it was opened, so its values are gone. Open it again. To replace a "
                   "file that is in use, write the new one under another name and rename it.")));
}

}  // namespace onnx_resume::platform
