#pragma once

// What comes before merge() where the ranks hold different parts of a model.

#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {

/// The node of each distributed tensor in the ranks' trees, by Record::whole.
std::map<std::string, Json> assemble_tensors(const std::vector<Json>& trees);

/// Where the ranks' `models` have different names, as the stages of a pipeline
/// do, gives each rank's tree all of them, with "absent" for what it lacks. It
/// does the same for the parameters of those models' optimizers.
std::vector<Json> align_stages(std::vector<Json> trees, const Paths& models);

/// Whether some ranks have given one name to different values, and others have
/// lacked it. Then the aligned trees were not parts of one model.
bool has_clash(const Json& merged, int depth = 0);

}  // namespace costep::checkpoint::detail
