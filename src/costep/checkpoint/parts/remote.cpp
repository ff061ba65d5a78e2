#include "costep/detail/checkpoint/remote.h"

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/io/directory.h"
#include "costep/checkpoint/parts/part.h"

namespace costep::checkpoint::detail {
namespace {

class RemotePart final : public Part {
 public:
  RemotePart(std::function<std::string(const std::string&)> save,
             std::function<Change(const std::string&)> prepare)
      : save_(std::move(save)), prepare_(std::move(prepare)) {}

  Json save(const std::string& path, Saving& saving) override {
    return saving.writer
        .adopt(save_(saving.writer.delegate(Json::Array(1, path))))
        .at(0);
  }

  void load(const Json& node, Loading& loading) override {
    loading.stage(prepare_(loading.reader.delegate(Json::Array(1, node))),
                  /*is_model=*/true);
  }

 private:
  std::function<std::string(const std::string&)> save_;
  std::function<Change(const std::string&)> prepare_;
};

/// What an owner holds between serve_load() and the end of the load.
struct ServedLoad {
  explicit ServedLoad(const Json& request)
      : reader(from_hex(request.at("directory").text()),
               request.at("id").text(), request.at("files")) {}

  Reader reader;
  Survey survey;
  Loading loading{reader, survey};
};

}  // namespace

PartPtr remote_part(std::function<std::string(const std::string& request)> save,
                    std::function<Change(const std::string& request)> prepare) {
  return std::make_shared<RemotePart>(std::move(save), std::move(prepare));
}

std::string serve_save(const std::vector<PartPtr>& parts,
                       const std::string& request) {
  const Json json = Json::parse(request);
  const std::filesystem::path directory = from_hex(json.at("directory").text());
  check_shared(directory, json.at("id").text());
  Writer writer(directory, json.at("id").text(), json.at("file").text());
  const Survey survey;
  Saving saving{writer, survey};
  Json::Array nodes;
  for (const Json& path : json.at("paths").array()) {
    nodes.push_back(parts.at(nodes.size())->save(path.text(), saving));
  }
  Json tree = std::move(nodes);
  writer.write_all(tree);
  return Json(Json::Object{{"nodes", tree}, {"files", writer.files()}}).dump();
}

Change serve_load(const std::vector<PartPtr>& parts,
                  const std::string& request) {
  const Json json = Json::parse(request);
  const auto served = std::make_shared<ServedLoad>(json);
  list_part(parts)->load(json.at("nodes"), served->loading);
  return {[served] { served->loading.apply(); },
          [served] { served->loading.undo(); }};
}

Value::List serve_read(const std::string& request) {
  const Json json = Json::parse(request);
  return ServedLoad(json).reader.decode(json.at("nodes")).as<Value::List>();
}

}  // namespace costep::checkpoint::detail
