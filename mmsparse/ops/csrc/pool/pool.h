#pragma once

namespace mmsparse {

template <class Module>
void bind_pool(Module&) {}

}  // namespace mmsparse
