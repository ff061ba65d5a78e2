// The parts that stand in front of another part.

#include "costep/checkpoint/parts/part.h"

namespace costep::checkpoint::detail {
namespace {

/// Passes each call to the part that `make` returns then.
class LatePart : public Part {
 public:
  explicit LatePart(std::function<PartPtr()> make) : make_(std::move(make)) {}

  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) override {
    make_()->survey(path, policy, found);
  }
  Json save(const std::string& path, Saving& saving) final {
    return make_()->save(path, saving);
  }
  void load(const Json& node, Loading& loading) final {
    loading.keep(make_()).load(node, loading);
  }
  void start_afresh(Loading& loading) final {
    loading.keep(make_()).start_afresh(loading);
  }

 private:
  std::function<PartPtr()> make_;
};

class PerRankPart final : public LatePart {
 public:
  PerRankPart(PartPtr part, OnResize policy)
      : LatePart([part = std::move(part)] { return part; }), policy_(policy) {}

  void survey(const std::string& path, std::optional<OnResize> /*policy*/,
              Survey& found) override {
    // The outermost policy at a path wins, so the user's overrides the one that
    // a wrapper declares for itself.
    LatePart::survey(path, found.policies.emplace(path, policy_).first->second,
                     found);
  }

 private:
  OnResize policy_;
};

class RandomPart final : public LatePart {
 public:
  using LatePart::LatePart;

  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) override {
    found.generators.insert(path);
    LatePart::survey(path, policy, found);
  }
};

}  // namespace

PartPtr late_part(std::function<PartPtr()> make) {
  return std::make_shared<LatePart>(std::move(make));
}

PartPtr per_rank_part(PartPtr part, OnResize policy) {
  return std::make_shared<PerRankPart>(std::move(part), policy);
}

PartPtr random_part(PartPtr part) {
  return std::make_shared<RandomPart>(
      [part = std::move(part)] { return part; });
}

}  // namespace costep::checkpoint::detail
