// The parts of the DLPack 1.x ABI that are needed to look at a tensor and to borrow memory.
#pragma once

#include <cstdint>

namespace mmsparse::dlpack {

enum Device : int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };
enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4 };

struct View {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Owned {
  uint32_t major, minor;
  void* manager;
  void (*release)(Owned* self);
  uint64_t flags;
  View view;
};

struct ExchangeApi {
  uint32_t major, minor;
  void* older;
  int (*allocate)(View* like, Owned** out, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  void *export_owned, *import_owned;
  int (*view)(void* object, View* out);
};

}  // namespace mmsparse::dlpack
