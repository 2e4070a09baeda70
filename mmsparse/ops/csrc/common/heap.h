#pragma once

namespace mmsparse {

// Asks glibc, once, to keep some freed memory for reuse, unless the environment has set it up.
// Otherwise it returns a network's features to the system after each step, and touching new pages
// takes up to a sixth of the next one.
void keep_freed_memory();

}  // namespace mmsparse
