#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace ebbtide::null_card {

enum class Place : std::uint8_t { kCard, kPinned, kPageable };

/// Knows where each address lies. The card's addresses have no memory behind them, so a host that
/// reads one crashes, as it would with a real card.
class AddressSpace {
 public:
  /// Large pinned blocks all show the same pages, so that they take no RAM.
  void* map(std::size_t bytes, Place place);
  /// Returns its size.
  std::size_t unmap(void* start);

  /// For memory that the caller has mapped.
  void add(void* start, std::size_t bytes, Place place);
  /// Returns its size, or 0 if it is unknown.
  std::size_t remove(void* start);

  [[nodiscard]] Place place_of(const void* pointer) const;

 private:
  struct Range {
    std::size_t bytes;
    Place place;
  };

  std::map<std::uintptr_t, Range> ranges_;
};

}  // namespace ebbtide::null_card
