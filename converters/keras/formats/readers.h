// The readers behind Formats().
#pragma once

#include <functional>

#include "converters/containers/archive.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

Checkpoint ReadHdf5Checkpoint(const Bytes& bytes);
// The members of a .keras archive, or the files of an unzipped one.
bool IsKerasMember(std::string_view name);
Checkpoint ReadKerasMembers(const Members& members);

using OpenFile = std::function<Bytes(const std::string& name)>;
// `open` takes a path inside the SavedModel, or a suffix for the bundle's prefix.
Checkpoint ReadSavedModel(const OpenFile& open);
Checkpoint ReadTrainCheckpoint(const OpenFile& open);

}  // namespace onnx_resume::keras
