#include "plugin/include/onnx_resume.h"

int main(int argc, char** argv) { return onnx_resume_main(argc, argv); }
