// A node's attributes. One that is missing, of another type or out of range is an error.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "ort/api.h"

namespace mmsparse::ort {

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  int integer(const char* name, int least, int most = INT_MAX) const {
    int64_t value = 0;
    expect(api->KernelInfoGetAttribute_int64(info_, name, &value), name, "an integer");
    return within(name, value, least, most);
  }

  bool flag(const char* name) const { return integer(name, 0, 1); }

  float real(const char* name) const {
    float value = 0;
    expect(api->KernelInfoGetAttribute_float(info_, name, &value), name, "a float");
    return finite(name, value);
  }

  std::vector<int64_t> integers(const char* name, int least, int most = INT_MAX) const {
    const auto values = list<int64_t>(api->KernelInfoGetAttributeArray_int64, name, "integers");
    for (const int64_t value : values) within(name, value, least, most);
    return values;
  }

  std::vector<float> reals(const char* name) const {
    const auto values = list<float>(api->KernelInfoGetAttributeArray_float, name, "floats");
    for (const float value : values) finite(name, value);
    return values;
  }

  std::string text(const char* name) const {
    const auto letters = list<char>(api->KernelInfoGetAttribute_string, name, "a string");
    return {letters.begin(), std::find(letters.begin(), letters.end(), '\0')};
  }

 private:
  template <class T, class Read>
  std::vector<T> list(Read read, const char* name, const char* kind) const {
    size_t size = 0;
    expect(read(info_, name, nullptr, &size), name, kind);
    std::vector<T> values(size);
    if (size) check(read(info_, name, values.data(), &size));
    return values;
  }

  static void expect(OrtStatus* status, const char* name, const char* kind) {
    if (!status) return;
    api->ReleaseStatus(status);
    fail("the attribute ", name, " must be ", kind);
  }

  static int within(const char* name, int64_t value, int least, int most) {
    if (value < least || value > most)
      fail("the attribute ", name, " must be ", least, " to ", most, ", got ", value);
    return int(value);
  }

  static float finite(const char* name, float value) {
    if (value - value != 0) fail("the attribute ", name, " must be finite, got ", value);
    return value;
  }

  const OrtKernelInfo* info_;
};

}  // namespace mmsparse::ort
