#include "costep/checkpoint/parts/part.h"

#include <set>

namespace costep::checkpoint::detail {
namespace {

void load_child(Part& part, const Json& node, std::string path,
                Loading& loading) {
  if (tag_of(node) != kKeepTag) {
    std::swap(loading.path, path);
    part.load(node, loading);
    loading.path = std::move(path);
  }
}

/// The dict of a node, be it tagged or not. Null if it has none.
template <class Node>
auto* members_of(Node& node) {
  auto* members = node.template get_if<Json::Object>();
  if (tag_of(node) == kOptimizerTag) {
    return members->front().second.template get_if<Json::Object>();
  }
  return tag_of(node).empty() ? members : nullptr;
}

/// Named entries. One without a name is a wrapped object, whose node the others
/// are added to.
class DictPart final : public Part {
 public:
  DictPart(const State& entries, bool may_wrap) {
    std::set<std::string_view> seen;
    for (const Entry& entry : entries) {
      if (!is_utf8(entry.name) || (entry.name.empty() && !may_wrap)) {
        refuse("the name of an entry must be UTF-8, and not empty");
      }
      if (!seen.insert(entry.name).second) {
        refuse("two entries are named '", entry.name, "'");
      }
      if (entry.name.empty()) {
        wrapped_ = entry.part;
      } else {
        parts_.emplace_back(escape_key(entry.name), entry.part);
      }
    }
  }

  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) override {
    if (wrapped_) {
      wrapped_->survey(path, policy, found);
    }
    for (const auto& [key, part] : parts_) {
      part->survey(join(path, key), policy, found);
    }
  }

  Json save(const std::string& path, Saving& saving) override {
    Json node = wrapped_ ? wrapped_->save(path, saving) : Json::Object{};
    for (const auto& [key, part] : parts_) {
      Json::Object* members = members_of(node);
      if (members == nullptr || (wrapped_ && has(*members, key))) {
        refuse("'", path, "' wraps a state that has no room for '", key, "'");
      }
      members->emplace_back(key, part->save(join(path, key), saving));
    }
    return node;
  }

  void load(const Json& node, Loading& loading) override {
    Json rest = node;
    Json::Object* members = members_of(rest);
    if (members == nullptr) {
      fail("it is a dict here, but not in the checkpoint");
    }
    std::vector<std::optional<Json>> own;
    for (const auto& part : parts_) {
      const auto found = std::ranges::find(*members, part.first,
                                           &Json::Object::value_type::first);
      if (found != members->end()) {
        own.emplace_back(std::move(found->second));
        members->erase(found);
      } else if (wrapped_) {
        own.emplace_back();
      } else {
        fail("the checkpoint has no entry '", unescape_key(part.first),
             "'; it has ", names_in(*members_of(node)));
      }
    }
    if (wrapped_) {
      wrapped_->load(rest, loading);
    }
    for (std::size_t i = 0; i < own.size(); ++i) {
      const auto& [key, part] = parts_[i];
      if (own[i]) {
        load_child(*part, *own[i], join(loading.path, key), loading);
      } else {
        part->start_afresh(loading);
      }
    }
  }

  void start_afresh(Loading& loading) override {
    if (wrapped_) {
      wrapped_->start_afresh(loading);
    }
    for (const auto& part : parts_) {
      part.second->start_afresh(loading);
    }
  }

 private:
  static bool has(const Json::Object& members, const std::string& key) {
    return std::ranges::count(members, key, &Json::Object::value_type::first) >
           0;
  }

  static std::string names_in(const Json::Object& members) {
    std::string names;
    for (const auto& member : members) {
      names += c10::str(names.empty() ? "'" : ", '", member.first, "'");
    }
    return names.empty() ? "none" : names;
  }

  PartPtr wrapped_;
  std::vector<std::pair<std::string, PartPtr>> parts_;
};

class ListPart final : public Part {
 public:
  explicit ListPart(std::vector<PartPtr> parts) : parts_(std::move(parts)) {}

  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) override {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      parts_[i]->survey(join(path, std::to_string(i)), policy, found);
    }
  }

  Json save(const std::string& path, Saving& saving) override {
    Json::Array items;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      items.push_back(parts_[i]->save(join(path, std::to_string(i)), saving));
    }
    return items;
  }

  void load(const Json& node, Loading& loading) override {
    if (node.array().size() != parts_.size()) {
      fail("it has ", parts_.size(), " items here, but ", node.array().size(),
           " in the checkpoint");
    }
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      load_child(*parts_[i], node.array()[i],
                 join(loading.path, std::to_string(i)), loading);
    }
  }

 private:
  std::vector<PartPtr> parts_;
};

}  // namespace

void Loading::stage(Change change, bool is_model) {
  const std::size_t place = is_model ? models_++ : staged_.size();
  staged_.insert(staged_.begin() + place, {path, std::move(change)});
}

void Loading::apply() {
  for (const Staged& staged : staged_) {
    path = staged.path;
    ++begun_;
    staged.change.apply();
  }
}

// In the order of apply(), so that a model is back before what derives from it.
void Loading::undo() {
  for (std::size_t i = 0; i < begun_; ++i) {
    try {
      staged_[i].change.undo();
    } catch (const std::exception& error) {
      TORCH_WARN("could not undo the load of '", staged_[i].path,
                 "': ", error.what());
    }
  }
  begun_ = 0;
}

PartPtr dict_part(const State& entries, bool may_wrap) {
  return std::make_shared<DictPart>(entries, may_wrap);
}

PartPtr list_part(std::vector<PartPtr> parts) {
  return std::make_shared<ListPart>(std::move(parts));
}

}  // namespace costep::checkpoint::detail
