#pragma once

namespace mmsparse {

template <class Module>
void bind_window(Module&) {}

}  // namespace mmsparse
