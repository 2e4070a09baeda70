#pragma once

namespace mmsparse {

template <class Module>
void bind_norm(Module&) {}

}  // namespace mmsparse
