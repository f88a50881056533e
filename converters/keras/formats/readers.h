// Keras's formats, each with a test that recognizes it.
#pragma once

#include <functional>

#include "converters/assemble/assembly.h"
#include "converters/containers/archive.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

inline bool IsLive(const Input& input) { return Member(input.state, "framework") == "keras"; }
Checkpoint ReadLive(const Input& input);

bool IsHdf5(const Input& input);
Checkpoint ReadHdf5File(const Input& input);

bool IsZip(const Input& input);
Checkpoint ReadZipFile(const Input& input);

bool IsFolder(const Input& input);
Checkpoint ReadFolder(const Input& input);

bool IsPickle(const Input& input);
Checkpoint ReadPickle(const Input& input);

bool IsSavedModel(const Input& input);
Checkpoint ReadSavedModelFolder(const Input& input);

bool IsTrainCheckpoint(const Input& input);
Checkpoint ReadTrainCheckpoint(const Input& input);

// The members of a .keras archive, or the files of an unzipped one.
bool IsKerasMember(std::string_view name);
Checkpoint ReadKerasMembers(const Members& members);

// `open` takes a path inside the SavedModel.
Checkpoint ReadSavedModel(const std::function<Bytes(const std::string& name)>& open);

}  // namespace onnx_resume::keras
