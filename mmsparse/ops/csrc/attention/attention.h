#pragma once

namespace mmsparse {

template <class Module>
void bind_attention(Module&) {}

}  // namespace mmsparse
