#include <numeric>
#include <utility>

#include "site_order/site_order.h"

namespace mmsparse::cpu {
namespace {

constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;

struct Entry {
  uint32_t key;
  int row;
};

void sort_by_digit(const Entry* from, Entry* to, int count, int shift) {
  int starts[kDigits] = {};
  for (int i = 0; i < count; ++i) ++starts[(from[i].key >> shift) % kDigits];
  std::exclusive_scan(starts, starts + kDigits, starts, 0);
  for (int i = 0; i < count; ++i) to[starts[(from[i].key >> shift) % kDigits]++] = from[i];
}

}  // namespace

int64_t site_order_workspace_bytes(int rows) { return 2 * sizeof(Entry) * rows; }

void sort_sites(const Context&, const SiteOrderJob& job, void* workspace) {
  const int rows = job.rows.capacity;
  Entry *entries = static_cast<Entry*>(workspace), *other = entries + rows;
  for (int row = 0; row < rows; ++row) entries[row].row = row;
  for (int p = 0; p < job.pass_count; ++p) {
    for (int i = 0; i < rows; ++i) entries[i].key = job.key_of(entries[i].row, job.passes[p]);
    for (int shift = 0; shift < job.passes[p].bits; shift += kDigitBits) {
      sort_by_digit(entries, other, rows, shift);
      std::swap(entries, other);
    }
  }
  for (int i = 0; i < rows; ++i) job.copy_row(i, entries[i].row);
}

}  // namespace mmsparse::cpu
