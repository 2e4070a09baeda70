#pragma once

namespace mmsparse {

template <class Module>
void bind_search(Module&) {}

}  // namespace mmsparse
