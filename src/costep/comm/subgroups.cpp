#include <c10/util/hash.h>

#include <array>
#include <set>

#include "costep/comm/bootstrap/leaders.h"
#include "costep/comm/group.h"
#include "costep/comm/group_state.h"
#include "costep/comm/operands.h"

namespace costep {
namespace {

using detail::GroupState;

/// The ranks that chose `color`, in the order of their keys.
std::vector<int> members_of(GroupState& parent, int color, int key,
                            std::uint64_t layout) {
  using Choice = std::array<int, 2>;
  const at::Tensor all = detail::scratch(parent.size * sizeof(Choice));
  auto* choices = static_cast<Choice*>(all.data_ptr());
  choices[parent.rank] = {color, key};
  const detail::PieceList pieces =
      detail::cut_evenly(detail::piece_of(all), parent.size);
  parent.run({.op = detail::Op::kSplit, .layout = layout}, 0,
             [&](detail::Backend& backend, detail::Call& call) {
               backend.all_gather(call, pieces, pieces[parent.rank]);
             });
  std::vector<int> members;
  for (int rank = 0; rank < parent.size; ++rank) {
    if (choices[rank][0] == color) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {},
                           [&](int rank) { return choices[rank][1]; });
  return members;
}

Group subgroup(GroupState& parent, int color, int key, std::uint64_t layout) {
  if (!parent.store) {
    detail::refuse(
        "split: the c10d group has no store where a subgroup could meet");
  }
  Group result;
  parent.in_turn([&] {
    const std::vector<int> members = members_of(parent, color, key, layout);
    if (color == Group::kNoColor) {
      return;
    }
    GroupOptions options = parent.options;
    options.timeout = parent.timeout;
    options.gpu_backend =
        parent.direct() != nullptr ? parent.direct()->for_subgroups : nullptr;
    const Interrupt watch = parent.watch(members);
    const auto rank = std::ranges::find(members, parent.rank) - members.begin();
    result = Group(GroupState::connect(
        parent.store->under(c10::str("split/", color)), static_cast<int>(rank),
        static_cast<int>(members.size()), options, watch, {&parent, members}));
  });
  return result;
}

}  // namespace

Group Group::split(int color, int key) const {
  if (color < kNoColor) {
    detail::refuse("split: a colour is kNoColor or not negative, but is ",
                   color);
  }
  return subgroup(state(), color, key, 0);
}

Group Group::split_by_host() const {
  return split(detail::host_leaders(*this)[rank()]);
}

Group Group::new_group(at::IntArrayRef ranks) const {
  const std::set<std::int64_t> distinct(ranks.begin(), ranks.end());
  if (ranks.empty() || distinct.size() != ranks.size() ||
      *distinct.begin() < 0 || *distinct.rbegin() >= size()) {
    detail::refuse("new_group: expected distinct ranks from 0 to ", size() - 1,
                   ", but got ", ranks);
  }
  const auto place = std::ranges::find(ranks, rank()) - ranks.begin();
  return subgroup(state(), distinct.contains(rank()) ? 0 : kNoColor,
                  static_cast<int>(place), c10::get_hash(ranks.vec()));
}

}  // namespace costep
