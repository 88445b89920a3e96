// A checksum is a few sums of 64-bit words, by column. One of torch's reductions writes them into a
// row of a table on the device, and the whole table comes to the host in one copy.
#include <ATen/ops/sum.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "torch_ext/device/checksummers.h"
#include "torch_ext/support/torch_internals.h"
#include "torch_ext/support/xxhash.h"

namespace ebbtide::torch_ext {
namespace {

using runtime::Sample;

constexpr std::int64_t kWordBytes = 8;
// Primes, so that words which have changed places mostly land in different sums.
constexpr std::int64_t kFewColumns = 7;
constexpr std::int64_t kManyColumns = 31;
constexpr std::int64_t kFirstTableBytes = 64 << 10;
constexpr std::int64_t kFirstTablesPerBudget = 256;
constexpr std::int64_t kLargestTablesPerBudget = 64;

at::Tensor view_of(const c10::Storage& storage, c10::ScalarType type, c10::IntArrayRef sizes,
                   c10::IntArrayRef strides, std::int64_t offset) {
  const at::Tensor whole = TensorView::flat(storage, type);
  return whole.as_strided(sizes, strides, offset);
}

class AcceleratorChecksummer final : public runtime::Checksummer {
 public:
  AcceleratorChecksummer(ManagedDevice& device, std::int64_t budget_bytes, bool sums_all_bytes)
      : device_(device),
        columns_(sums_all_bytes ? kManyColumns : kFewColumns),
        row_bytes_(2 * (columns_ + 1) * kWordBytes),
        first_rows_(std::min(kFirstTableBytes, budget_bytes / kFirstTablesPerBudget) / row_bytes_),
        most_rows_(budget_bytes / kLargestTablesPerBudget / row_bytes_) {}

  void begin_step() override {
    drop_unwanted();
    const std::int64_t used_rows = std::exchange(step_rows_, 0);
    const std::int64_t rows = std::max({std::min(2 * used_rows, most_rows_), first_rows_, 1L});
    if (table_ && (used_rows <= table_rows() || rows <= table_rows())) return;
    finish();
    table_ = storage_of(*device_.allocate(rows * row_bytes_));
  }

  runtime::Checksum start(runtime::Buffer& buffer, Sample sample) override {
    if (std::ssize(pending_) == table_rows()) finish();
    const c10::OptionalStreamGuard stream(device_.home_stream());
    const BareDispatch bare;
    const c10::Storage storage = storage_of(buffer);
    try {
      const std::int64_t sum_bytes =
          fill_row(table_, std::ssize(pending_) * row_bytes_, storage, sample);
      ++step_rows_;
      return pending_.emplace_back(std::make_shared<Hash>(), sum_bytes).first;
    } catch (const c10::OutOfMemoryError&) {
      // The runtime may be evicting already, so no room can be made for the reduction.
      return take_on_host(storage, sample);
    }
  }

  void finish() override {
    drop_unwanted();
    if (pending_.empty()) return;
    const c10::OptionalStreamGuard stream(device_.home_stream());
    const BareDispatch bare;
    const at::Tensor rows =
        view_of(table_, c10::kByte, {std::ssize(pending_) * row_bytes_}, {1}, 0).cpu();
    const auto* row = rows.const_data_ptr<std::uint8_t>();
    for (const auto& [hash, sum_bytes] : pending_) {
      *hash = XXH3_64bits(row, sum_bytes);
      row += row_bytes_;
    }
    pending_.clear();
  }

 private:
  using Hash = std::optional<std::uint64_t>;

  [[nodiscard]] std::int64_t table_rows() const {
    return static_cast<std::int64_t>(table_.nbytes()) / row_bytes_;
  }

  /// Checksums that nothing refers to any more are not worth a wait.
  void drop_unwanted() {
    while (!pending_.empty() && pending_.back().first.use_count() == 1) pending_.pop_back();
  }

  /// Sums of integers are the same on any device.
  runtime::Checksum take_on_host(const c10::Storage& storage, Sample sample) {
    // Checksums are delivered in order.
    finish();
    const at::Tensor bytes = TensorView::flat(storage, c10::kByte).cpu();
    const at::Tensor row = bytes.new_empty(row_bytes_);
    const std::int64_t sum_bytes = fill_row(row.storage(), 0, bytes.storage(), sample);
    return std::make_shared<Hash>(XXH3_64bits(row.const_data_ptr(), sum_bytes));
  }

  /// Returns how many bytes of the row it has written.
  [[nodiscard]] std::int64_t fill_row(const c10::Storage& table, std::int64_t row_offset_bytes,
                                      const c10::Storage& storage, Sample sample) const {
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    const auto sum = [&](std::int64_t lines, std::int64_t columns, std::int64_t stride,
                         std::int64_t offset) {
      at::Tensor sums = view_of(table, c10::kLong, {columns}, {1}, row_offset_bytes / kWordBytes);
      at::sum_out(sums, view_of(storage, c10::kLong, {lines, columns}, {stride, 1}, offset), {0});
      return columns * kWordBytes;
    };
    if (sample.offset_bytes) {
      const std::int64_t last_bytes = bytes - Sample::kLineBytes - *sample.offset_bytes;
      return sum(1 + last_bytes / Sample::kPeriodBytes, Sample::kLineBytes / kWordBytes,
                 Sample::kPeriodBytes / kWordBytes, *sample.offset_bytes / kWordBytes);
    }
    // The lines overlap by just so much that the last one ends at the last word.
    const std::int64_t words = bytes / kWordBytes;
    const std::int64_t lines = std::max<std::int64_t>(words / columns_, 1);
    const std::int64_t sum_bytes =
        words == 0 ? 0 : sum(lines, words - (lines - 1) * columns_, columns_, 0);
    const std::int64_t odd_bytes = bytes % kWordBytes;
    if (odd_bytes > 0) {
      view_of(table, c10::kByte, {odd_bytes}, {1}, row_offset_bytes + sum_bytes)
          .copy_(view_of(storage, c10::kByte, {odd_bytes}, {1}, bytes - odd_bytes));
    }
    return sum_bytes + odd_bytes;
  }

  ManagedDevice& device_;
  std::int64_t columns_;
  std::int64_t row_bytes_;
  std::int64_t first_rows_;
  std::int64_t most_rows_;
  c10::Storage table_;
  /// For each row in use, where its hash goes and how many of its bytes count.
  std::vector<std::pair<std::shared_ptr<Hash>, std::int64_t>> pending_;
  /// A step that needs more rows than the table has waits each time that it is full.
  std::int64_t step_rows_ = 0;
};

}  // namespace

std::unique_ptr<runtime::Checksummer> make_accelerator_checksummer(ManagedDevice& device,
                                                                   std::int64_t budget_bytes,
                                                                   bool sums_all_bytes) {
  return std::make_unique<AcceleratorChecksummer>(device, budget_bytes, sums_all_bytes);
}

}  // namespace ebbtide::torch_ext
