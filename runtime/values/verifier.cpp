#include "runtime/values/verifier.h"

#include <set>

namespace ebbtide::runtime {
namespace {

// Successive steps sample lines that lie far apart, and all lines in turn.
constexpr std::int64_t kLinesPerMove = 41;

}  // namespace

void Verifier::begin_step() {
  if (!checksummer_) return;
  sampled_line_ = (sampled_line_ + kLinesPerMove) % Sample::kLinesPerPeriod;
  checksummer_->begin_step();
}

void Verifier::note_contents(Value& value) {
  if (!checksummer_ || value.comparison == Value::Comparison::kNone) return;
  const bool is_whole = compares_all_bytes_ || value.comparison == Value::Comparison::kWhole ||
                        value.bytes <= Sample::kLargestWholeBytes;
  value.sample = {};
  if (!is_whole) value.sample = {static_cast<std::int16_t>(sampled_line_ * Sample::kLineBytes)};
  value.checksum = checksummer_->start(*value.buffer, value.sample);
}

void Verifier::note_replay(const Recipe& recipe, std::span<Value* const> remade) {
  if (!checksummer_) return;
  const std::int64_t number = first_replay_ + std::ssize(replays_);
  Replay& replay = replays_.emplace_back(Replay{recipe.origin});
  for (const Value* input : recipe.inputs) {
    if (input->unchecked_replay >= first_replay_) {
      replay.unchecked_sources.push_back(input->unchecked_replay);
    }
  }
  for (Value* value : remade) {
    Checksum found = value->checksum ? checksummer_->start(*value->buffer, value->sample) : nullptr;
    value->unchecked_replay = found ? -1 : number;
    if (found) comparisons_.push_back({value, number, value->checksum, std::move(found)});
  }
}

void Verifier::compare(bool may_wait) {
  if (comparisons_.empty()) return;
  if (may_wait) checksummer_->finish();
  // Checksums are delivered in order.
  auto next = comparisons_.begin();
  for (; next != comparisons_.end() && next->found->has_value(); ++next) {
    if (*next->found == *next->expected) continue;
    next->value->is_refuted = true;
    if (!mismatch_) mismatch_ = blame(next->replay);
  }
  comparisons_.erase(comparisons_.begin(), next);
}

Mismatch Verifier::blame(std::int64_t replay) const {
  Mismatch mismatch;
  // A source is older than its reader, so going from the newest down visits each once.
  for (std::set<std::int64_t> left{replay}; !left.empty();) {
    const Replay& suspect = replays_[left.extract(std::prev(left.end())).value() - first_replay_];
    mismatch.suspects.push_back(suspect.origin);
    left.insert(suspect.unchecked_sources.begin(), suspect.unchecked_sources.end());
  }
  return mismatch;
}

void Verifier::forget_values() {
  compare(true);
  if (mismatch_) {
    for (OpOrigin& suspect : mismatch_->suspects) suspect.op = planner::kNone;
  }
  first_replay_ += std::ssize(replays_);
  replays_.clear();
}

}  // namespace ebbtide::runtime
