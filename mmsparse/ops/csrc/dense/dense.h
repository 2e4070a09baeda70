#pragma once

namespace mmsparse {

template <class Module>
void bind_dense(Module&) {}

}  // namespace mmsparse
