#include "common/heap.h"

#include <cstdlib>
#include <cstring>
#include <initializer_list>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "common/call.h"

namespace mmsparse {

void keep_freed_memory() {
#ifdef __GLIBC__
  [[maybe_unused]] static const bool asked = [] {
    if (host.keeps_freed_memory) return false;
    for (const char* name : {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                             "MALLOC_MMAP_MAX_"})
      if (std::getenv(name)) return false;
    const char* tunables = std::getenv("GLIBC_TUNABLES");
    if (tunables && std::strstr(tunables, "glibc.malloc.")) return false;
    // Setting either stops glibc from raising the first by itself, which it does up to this size.
    return mallopt(M_MMAP_THRESHOLD, 32 << 20) && mallopt(M_TRIM_THRESHOLD, 256 << 20);
  }();
#endif
}

}  // namespace mmsparse
